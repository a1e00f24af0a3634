import io
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import tarfile

import boto3
import numpy as np
import pytest
import torch
import transformers
import webdataset
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader

from tests.support.files import write
from tests.support.models import tokenizer, vectors
from tests.support.oracle import assert_same
from ti_loader.training import ImageTextDataset


def picture(mode="RGB", colour=(255, 0, 0), **options):
    buffer = io.BytesIO()
    Image.new(mode, (24, 16), colour).save(buffer, **{"format": "PNG"} | options)
    return buffer.getvalue()


def dataset(folder, files, tok=None, **options):
    for name, data in files.items():
        write(folder / name, data)
    return ImageTextDataset(folder, tok or tokenizer(), "<x>", size=8, **options)


def captions(data):
    return [picture.captions for picture in data.pictures]


def test_pictures_as_people_keep_them(tmp_path):
    exif, halves = Image.Exif(), Image.fromarray(np.repeat(np.uint8([[0] * 8 + [255] * 8]), 16, 0))
    exif[0x0112] = 6  # Turn it a quarter clockwise: the dark left half comes to the top.
    halves.save(tmp_path / "0.JPG", exif=exif, quality=100)
    files = {
        "1.PNG": picture("RGBA", (0, 0, 0, 0)),
        "2.jpeg": picture("CMYK", (0, 255, 255, 0), format="JPEG"),
        "3.png": picture("I;16", 0x8000),
        "sub/4.webp": picture("L", 0, format="WEBP", lossless=True),
        ".DS_Store": b"\0",
        "._1.PNG": b"\0",
        "Thumbs.db": b"\0",
    }
    turned, *plain = (item["pixel_values"] for item in dataset(tmp_path, files))
    assert turned[:, :3].max() < -0.9 and turned[:, 5:].min() > 0.9
    wanted = torch.tensor([[1.0, 1, 1], [1, -1, -1], [0, 0, 0], [-1, -1, -1]])
    assert_same(torch.stack(plain), wanted[..., None, None].expand(4, 3, 8, 8), 0.02)


def test_captions_from_files_tables_and_templates(tmp_path):
    files = {name: picture() for name in ("a.v2.png", "b/é.png", "c/1.png", "d.png")} | {
        "a.v2.TXT": b"\xef\xbb\xbfa <x> cat\r\n\r\n<X>, 007 \r\n",
        "b/metadata.csv": '\ufefffile_name,text\r\ne\u0301.png,"a <x>, ""NA"""\r\n,\r\n'.encode(),
        "metadata.jsonl": json.dumps({"file_name": "./c/1.png", "text": "猫\u2028<x>"}, ensure_ascii=False).encode(),
    }
    data = dataset(tmp_path, files, kind="style")
    assert captions(data)[:3] == [["a <x> cat", "<X>, 007"], ['a <x>, "NA"'], ["猫\u2028<x>"]]
    assert "a picture in the style of <x>" in captions(data)[3]
    random.seed(0)
    drawn = {tuple(item["input_ids"][item["attention_mask"].bool()].tolist()) for item in (data[0] for _ in range(20))}
    assert drawn == {tuple(tokenizer().encode(text)) for text in captions(data)[0]}


@pytest.mark.parametrize(
    "other",
    [
        lambda: transformers.BertTokenizer(
            vocab={t: i for i, t in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "x"])}
        ),
        lambda: transformers.GPT2Tokenizer(vocab={t: i for i, t in enumerate("<x>")}, merges=[]),
    ],
)
def test_any_tokenizer(other, tmp_path):
    item = dataset(tmp_path, {"a.png": picture(), "a.txt": b"<x>"}, other())[0]
    assert item["input_ids"].shape == (77,)
    assert item["input_ids"][item["attention_mask"].bool()].tolist() == other().encode("<x>")


def test_every_problem_is_reported_by_name(pipe, tmp_path):
    pipe.add_textual_inversion_embedding("<x>", vectors(3))
    files = {f"{name}.png": picture() for name in ("good", "lacks", "latin", "long")} | {
        "cut.png": picture()[:50],
        "page.jpg": b"<html>",
        "lacks.txt": b"a <x>\na cat",
        "latin.txt": "café <x>".encode("latin-1"),
        "long.txt": b"cat " * 74 + b"<x>",
        "metadata.csv": b"file_name,text\ngone.png,<x>\n",
        "sub/metadata.jsonl": b'{"file_name": "a.png", "text": "<x>"}\n{oops\n',
        "more/metadata.csv": b"file_name,text\na.png,<x>, red\n",
    }
    with pytest.raises(ValueError, match="8 problem") as caught:
        dataset(tmp_path, files, pipe.tokenizer)
    for part in ("cut.png cannot", "page.jpg cannot", "lacks.png lacks", "latin.txt is not UTF-8", "long.png is too"):
        assert part in str(caught.value)
    for part in ("names 'gone.png'", "line 2, is not valid JSON", "line 2, has more cells"):
        assert part in str(caught.value)


@pytest.mark.parametrize("table", ["File_Name ; Text\na.png;a <x>, red\n", "caption\tfile_name\na <x>, red\ta.png"])
def test_tables_as_spreadsheets_save_them(table, tmp_path):
    assert captions(dataset(tmp_path, {"a.png": picture(), "metadata.csv": table.encode()})) == [["a <x>, red"]]


@pytest.mark.parametrize(("table", "message"), [(b"file_name,text", "no rows"), (b"My pictures\n", "begins with")])
def test_a_table_that_gives_no_captions_is_refused(table, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        dataset(tmp_path, {"a.png": picture(), "metadata.csv": table})


def test_a_folder_with_no_pictures(tmp_path):
    with pytest.raises(ValueError, match="holds no pictures"):
        dataset(tmp_path, {"a.txt": b"<x>"})


def test_shards_on_disk_and_on_s3(s3, tmp_path):
    for number, caption in enumerate(({"txt": "a <x>\nthe <x>"}, {"json": {"caption": "my <x>"}})):
        with webdataset.TarWriter(str(path := tmp_path / f"part-{number}.tar")) as shard:
            shard.write({"__key__": "one", "png": picture()} | caption)
        s3.put(f"set/{path.name}", path.read_bytes())
    for location in (tmp_path, f"{tmp_path}/part-{{0..1}}.tar", f"{s3.uri}/set", f"{s3.uri}/set/part-{{0..1}}.tar"):
        data = ImageTextDataset(location, tokenizer(), "<x>", size=8)
        assert captions(data) == [["a <x>", "the <x>"], ["my <x>"]]
        assert data[1]["pixel_values"][:, 0, 0].tolist() == [1, -1, -1]
    with pytest.raises(ValueError, match=r"part-2\.tar does not exist"):
        ImageTextDataset(f"{s3.uri}/set/part-{{0..2}}.tar", tokenizer(), "<x>")


def test_a_plain_tar_of_a_folder(tmp_path):
    files = {"a.v1.PNG": picture(), "b.png": picture(), "._b.png": b"", "b.txt": b"b <x>", "a.v1.txt": b"a <x>"}
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        for name, data in files.items():
            archive.add(write(tmp_path / name, data), f"./{name}")
    assert captions(ImageTextDataset(tmp_path / "all.tar", tokenizer(), "<x>")) == [["a <x>"], ["b <x>"]]
    write(tmp_path / "cut.tar", (tmp_path / "all.tar").read_bytes()[:1560])
    with pytest.raises(ValueError, match=r"cut\.tar is not a whole tar file"):
        ImageTextDataset(tmp_path / "cut.tar", tokenizer(), "<x>")


ROWS = 'a.png,"a <x>, red"\nb.png,"the <x>\non two lines"\n'


@pytest.mark.parametrize(
    "table",
    [
        f"sep=,\r\nfile_name,text\r\n{ROWS}",
        f"My pictures; 2027,\n\nfile_name,text\n{ROWS}",
        f'"File Name","Text"\n{ROWS} , \n',
        'sep=;\nFilename;Caption;;\na.png;a <x>, red;;\nb.png;"the <x>\non two lines";;',
    ],
)
def test_what_lies_above_the_header_and_how_it_is_spelled_change_nothing(table, tmp_path):
    data = dataset(tmp_path, {"a.png": picture(), "b.png": picture(), "metadata.csv": table.encode()})
    assert captions(data) == [["a <x>, red"], ["the <x>\non two lines"]]


@pytest.mark.parametrize("rest", ["", "\n", "\nc.png,my <x>\n", '\nc.png,"my <x>"\n', '\nc.png,a <x> of 12"\n'])
def test_an_unclosed_quote_is_refused_with_its_line(rest, tmp_path):
    table = f'sep=,\nfile_name,text\na.png,<x>\nb.png,"a <x>{rest}'
    with pytest.raises(ValueError, match=r"line 4, is not valid CSV \(a quote is not closed"):
        dataset(tmp_path, {f"{name}.png": picture() for name in "abc"} | {"metadata.csv": table.encode()})


PEAK = """
import os, resource, sys, psutil
if os.fork():  # A new program inherits the peak of the process that started it, and a forked child does not.
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
from tests.support.models import tokenizer
from ti_loader.training import ImageTextDataset
tok, before = tokenizer(), psutil.Process().memory_info().rss
data = ImageTextDataset(sys.argv[1], tok, "<x>")
data[0], data[39]
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(len(data), peak - before)
"""


def test_forty_large_photos_take_little_memory(tmp_path):
    exif, photo = Image.Exif(), Image.effect_noise((60, 40), 64).convert("RGB").resize((6000, 4000), 0)
    exif[0x0112] = 6
    photo.save(tmp_path / "00.jpg", exif=exif, progressive=True)
    photo.save(tmp_path / "01.jpg", exif=exif)
    for number in range(2, 39):
        shutil.copy(tmp_path / f"0{int(number > 7)}.jpg", tmp_path / f"{number:02}.jpg")
    photo.convert("RGBA").save(tmp_path / "39.png", exif=exif, compress_level=1)
    found = subprocess.run([sys.executable, "-c", PEAK, tmp_path], capture_output=True, text=True, check=True)
    count, growth = map(int, found.stdout.split())
    assert count == 40 and growth < 0.5e9


def test_a_large_picture_that_is_cut_short_is_reported(tmp_path):
    Image.effect_noise((1500, 1000), 64).save(buffer := io.BytesIO(), "JPEG")
    with pytest.raises(ValueError, match=r"(?s)1 problem.*cut\.jpg cannot be read"):
        dataset(tmp_path, {"cut.jpg": buffer.getvalue()[:-5000], "whole.jpg": buffer.getvalue()})


def test_datasets_on_s3_in_a_spawned_worker(pipe, s3):
    pipe.add_textual_inversion_embedding("<x>", vectors(3))
    s3.put("set/a.png", picture())
    s3.put("set/a.txt", b"a <x>")
    keyed = boto3.Session(os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"])
    tenant = pipe.with_textual_inversions({"<x>": vectors(2)})
    sets = [
        ImageTextDataset(f"{s3.uri}/set", owner.tokenizer, "<x>", size=8, boto3_session=session)
        for owner, session in ((pipe, None), (tenant, boto3.Session()), (pipe, keyed))
    ]
    loader = DataLoader(ConcatDataset(sets), batch_size=None, num_workers=1, multiprocessing_context="spawn")
    assert_same(list(loader), [data[0] for data in sets])
    with pytest.raises(ValueError, match="secret key"):
        pickle.dumps(sets[2])
