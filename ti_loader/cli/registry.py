"""The registry's commands, from `publish` to `verify`."""

import argparse
from contextlib import suppress
from pathlib import Path

from ti_loader.cli import _options, _output
from ti_loader.errors import AccessError, BadValueError, NotFoundError


def register(commands: _options.Commands) -> None:
    runs: dict[str, _options.Run] = {"publish": publish, "list": list_, "history": history, "log": log}
    runs |= {"alias": alias, "pull": pull, "sync": sync, "delete": delete, "purge": purge, "verify": verify}
    parsers = {name: _options.command(commands, name, run) for name, run in runs.items()}
    parsers["publish"].add_argument("sources", nargs="+", metavar="SOURCE", help=_options.SOURCE)
    parsers["publish"].add_argument("--name", help="the name of a single embedding (default: its trigger)")
    parsers["publish"].add_argument("--description", help="text that is kept with the version")
    parsers["list"].add_argument("--long", action="store_true", help="add the newest version and the aliases")
    parsers["list"].add_argument("--deleted", action="store_true", help="list the deleted names instead")
    for name in ("history", "log", "alias", "delete"):
        parsers[name].add_argument("name", metavar="NAME")
    parsers["alias"].add_argument("alias", metavar="ALIAS")
    parsers["alias"].add_argument("version", metavar="VERSION", type=int)
    parsers["pull"].add_argument("reference", metavar="REFERENCE", help="name, name@3 or name@alias")
    parsers["pull"].add_argument(
        "output", metavar="OUTPUT", nargs="?", type=Path, default=Path(), help="a file, or a folder (default: .)"
    )
    parsers["pull"].add_argument("--force", action="store_true", help="replace a file that exists")
    parsers["sync"].add_argument("folder", metavar="FOLDER", type=Path, help="such as ComfyUI/models/embeddings")
    parsers["sync"].add_argument("--alias", help="mirror this alias (default: the newest versions)")
    parsers["sync"].add_argument("--force", action="store_true", help="replace files that this sync did not write")
    parsers["delete"].add_argument("--undo", action="store_true", help="bring a deleted name back")
    target = parsers["purge"].add_mutually_exclusive_group(required=True)
    target.add_argument("reference", metavar="REFERENCE", nargs="?", help="name@3, or name for all its versions")
    target.add_argument("--all", action="store_true", help="every name of --namespace")
    parsers["purge"].add_argument("--yes", action="store_true", help="do not ask for confirmation")
    for name in ("publish", "alias", "delete", "purge"):
        parsers[name].add_argument("--note", help="text for the log")
    for parser in parsers.values():
        _options.add_registry(parser)
        _options.add_json(parser)


def _show(arguments: argparse.Namespace, **fields: object) -> None:
    _output.show([fields], list(fields), as_json=arguments.json)


def publish(arguments: argparse.Namespace) -> int:
    """Check embeddings and add them to the registry."""
    from ti_loader.registry import PublishReport, names

    registry, texts = _options.open_registry(arguments), {"description": arguments.description, "note": arguments.note}
    if arguments.name is None:
        report = registry.publish_all(arguments.sources, **texts)
    elif len(arguments.sources) > 1:
        raise BadValueError("--name names one source. Publish the others on their own.")
    else:
        result = registry.publish(arguments.sources[0], arguments.name, **texts)
        report = PublishReport({names.checked_name(arguments.name): result}, {}) if isinstance(result, int) else result
    rows: list[dict[str, object]] = [{"name": name, "version": version} for name, version in report.published.items()]
    if arguments.json:
        rows += [{"source": source, "error": problem} for source, problem in report.skipped.items()]
    _output.show(rows, ["name", "version"], as_json=arguments.json)
    return 1 if report.skipped else 0


def list_(arguments: argparse.Namespace) -> None:
    """List the registry's names."""
    from ti_loader.threads.parallel import each

    registry = _options.open_registry(arguments)

    def details(name: str) -> dict[str, object]:
        versions = registry.history(name)
        newest = vars(versions[-1]) if versions else {"name": name}  # It may have been purged since the listing.
        return newest | {"aliases": {alias: v.version for v in versions for alias in v.aliases}}

    names = registry.names(deleted=arguments.deleted)
    rows = each(details, names, label="Reading") if arguments.long else [{"name": name} for name in names]
    columns = ["name", "version", "aliases", "shapes", "time"] if arguments.long else ["name"]
    _output.show(rows, columns, as_json=arguments.json)


def history(arguments: argparse.Namespace) -> None:
    """List the versions of a name."""
    rows = [vars(version) for version in _options.open_registry(arguments).history(arguments.name)]
    columns = ["version", "aliases", "shapes", "time", "digest", "origin", "description", "triggers"]
    _output.show(rows, columns, as_json=arguments.json, below="metadata")


def log(arguments: argparse.Namespace) -> None:
    """List each publish, alias move, delete, restore and purge of a name."""
    rows = [vars(event) for event in _options.open_registry(arguments).log(arguments.name)]
    _output.show(rows, ["time", "action", "version", "alias", "note"], as_json=arguments.json)


def alias(arguments: argparse.Namespace) -> None:
    """Point an alias, such as prod, at a version."""
    _options.open_registry(arguments).set_alias(arguments.name, arguments.alias, arguments.version, note=arguments.note)
    _show(arguments, name=arguments.name, alias=arguments.alias, version=arguments.version)


def pull(arguments: argparse.Namespace) -> None:
    """Download a version as a safetensors file."""
    registry, output = _options.open_registry(arguments), arguments.output
    try:
        version = registry.resolve(arguments.reference)
    except NotFoundError:
        with suppress(AccessError):
            registry.names()  # After a listing, the refusal can suggest a spelling.
        version = registry.resolve(arguments.reference)
    path = output / f"{version.name}.safetensors" if output.is_dir() or not output.suffix else output
    _output.write_new({path: registry.download(version)}, force=arguments.force)
    _show(arguments, name=version.name, version=version.version, file=str(path))


def sync(arguments: argparse.Namespace) -> int:
    """Mirror the registry into a folder for A1111 or ComfyUI."""
    report = _options.open_registry(arguments).sync(arguments.folder, arguments.alias, force=arguments.force)
    changes = {"written": report.written, "removed": report.removed}
    rows = [{"name": name, "change": change} for change, names in changes.items() for name in names]
    rows += [{"name": name, "change": "skipped", "error": problem} for name, problem in report.skipped.items()]
    if rows or arguments.json:
        _output.show(rows, ["name", "change"], as_json=arguments.json)
    else:
        print(f"The {len(report.unchanged)} file(s) in {arguments.folder} are up to date.")
    return 1 if report.skipped else 0


def delete(arguments: argparse.Namespace) -> None:
    """Hide a name. Its versions stay, and --undo brings them back."""
    registry = _options.open_registry(arguments)
    (registry.restore if arguments.undo else registry.delete)(arguments.name, note=arguments.note)
    _show(arguments, name=arguments.name, deleted=not arguments.undo)


def purge(arguments: argparse.Namespace) -> None:
    """Erase a version, a name or a whole namespace, for good."""
    from ti_loader.registry.names import purge_target

    registry = _options.open_registry(arguments)
    if arguments.all and arguments.namespace is None:
        raise BadValueError("--all purges a namespace. Pass --namespace, or purge the root's names one by one.")
    name, number = ("every name", None) if arguments.all else purge_target(arguments.reference)
    if not arguments.yes:
        versions = "every version" if number is None else f"version {number}"
        _output.confirm(f"This erases {versions} of {name} at {registry.location}, and cannot be undone.")
    if arguments.all:
        purged = registry.purge_all(note=arguments.note)
    else:
        purged = {name: registry.purge(arguments.reference, note=arguments.note)}
    rows = [{"name": name, "purged": numbers} for name, numbers in purged.items()]
    _output.show(rows, ["name", "purged"], as_json=arguments.json)


def verify(arguments: argparse.Namespace) -> int:
    """Check every record and file of the registry against its digest."""
    registry = _options.open_registry(arguments)
    rows = [{"subject": subject, "error": problem} for subject, problem in registry.verify().items()]
    if rows or arguments.json:
        _output.show(rows, ["subject", "error"], as_json=arguments.json)
    else:
        print(f"No damage in the {len(registry.names())} name(s) at {registry.location}.")
    return 1 if rows else 0
