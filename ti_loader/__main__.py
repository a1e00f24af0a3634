"""`python -m ti_loader`, which `accelerate launch -m` needs."""

from ti_loader.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
