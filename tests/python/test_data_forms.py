"""Tables, pictures and sound as other programs save them give what their CSV, PNG and WAV give."""

import json

import numpy as np
import openpyxl
import pandas as pd
import polars
import pytest
import soundfile
from PIL import Image

random = np.random.default_rng(0)


def with_title(table, path):
    with pd.ExcelWriter(path, engine="openpyxl") as book:
        pd.DataFrame({"About": ["Orders"]}).to_excel(book, sheet_name="Read me")
        table.to_excel(book, sheet_name="Data", index=False, startrow=3, startcol=2)
        book.sheets["Data"]["C1"] = "Orders of 2024"


def since_1904(table, path):
    with pd.ExcelWriter(path, engine="openpyxl") as book:
        book.book.epoch = openpyxl.utils.datetime.CALENDAR_MAC_1904
        table.to_excel(book, index=False)


TABLES = {
    "openpyxl.xlsx": lambda table, path: table.to_excel(path, index=False, engine="openpyxl"),
    "xlsxwriter.XLSX": lambda table, path: polars.from_pandas(table).write_excel(path),
    "title.xlsx": with_title,
    "1904.xlsx": since_1904,
    "snappy.parquet": lambda table, path: table.to_parquet(path),
    "polars.parquet": lambda table, path: polars.from_pandas(table).write_parquet(path),
    "index.parquet": lambda table, path: table.to_parquet(path, index=True, compression="gzip"),
    "pages.parquet": lambda table, path: table.to_parquet(
        path, compression="zstd", data_page_version="2.0", row_group_size=70
    ),
    "spark.parquet": lambda table, path: table.to_parquet(
        path, compression="lz4", use_deprecated_int96_timestamps=True
    ),
    "narrow.parquet": lambda table, path: table.astype(
        {"amount": "float32", "shop": "category", "items": "uint8", "day": "datetime64[ns]"}
    ).to_parquet(path),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_trains_as_its_csv(name, trainer, tmp_path):
    table = pd.DataFrame(
        {
            "amount": np.where(random.random(300) < 0.1, np.nan, random.normal(size=300).round(3)),
            "items": random.integers(0, 200, 300),
            "shop": random.choice(["Zürich, Nord", 'the "old" one', "web", None], 300),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 9000, 300), "h"),
            "member": random.random(300) < 0.5,
            "label": random.choice(["yes", "no"], 300),
        }
    )
    table.to_csv(tmp_path / "t.csv", index=False)
    TABLES[name](table, tmp_path / name)
    results = []
    for file in ("t.csv", name):
        trainer("init", file, "--force")
        trainer("train", "--set", "model.epochs=2")
        for given in ("t.csv", name):
            trainer("predict", "model.ini", given, "-o", "out.dat")
            results.append((tmp_path / "out.dat").read_bytes())
    assert len(results[0]) == 300 * 2 * 4 and len(set(results)) == 1


def test_percents_merged_cells_and_durations_are_what_they_show(trainer, tmp_path):
    table = pd.DataFrame(
        {"region": np.repeat(["north", "south"], 20), "rate": random.integers(0, 999, 40) / 10}
    )
    table["wait"], table["label"] = random.integers(0, 9000, 40) / 2, random.choice(["a", "b"], 40)
    table.assign(rate=table.rate.astype(str) + "%").to_csv(tmp_path / "t.csv", index=False)
    with pd.ExcelWriter(tmp_path / "t.xlsx", engine="openpyxl") as book:
        table.assign(rate=(table.rate / 100).round(3)).to_excel(book, index=False)
        sheet = book.sheets["Sheet1"]
        sheet.merge_cells("A2:A21")
        for row, (rate, wait) in enumerate(sheet["B2:C41"]):
            rate.number_format, wait.number_format = ["0%", "0.0%"][row % 2], '0"%"'
    for unit in ("ms", "ns"):
        waits = pd.to_timedelta(table.wait, "s").astype(f"timedelta64[{unit}]")
        table.assign(wait=waits).to_parquet(tmp_path / f"{unit}.parquet")
    polars.read_parquet(tmp_path / "ms.parquet").write_parquet(tmp_path / "polars.parquet")
    trainer("init", "t.csv")
    trainer("train", "--set", "model.epochs=2")
    results = set()
    for name in ("t.csv", "t.xlsx", "ms.parquet", "ns.parquet", "polars.parquet"):
        trainer("predict", "model.ini", name, "-o", "out.dat")
        results.add((tmp_path / "out.dat").read_bytes())
    assert len(results) == 1


def seen(trainer, folder, shape, file):
    (folder / "model.ini").write_text(f"[Model]\n[x]\ntype = identity\ninput_shape = {shape}\n")
    return np.array(
        json.loads(trainer("predict", "model.ini", file, "--json").splitlines()[0])["values"]
    )


@pytest.mark.parametrize(
    ("name", "mode", "options", "limit"),
    [
        ("a.webp", "RGB", {"lossless": True}, 0),
        ("a.WEBP", "RGBA", {"quality": 95}, 3),
        ("a.gif", "P", {}, 0),
        ("a.tif", "RGB", {}, 0),
        ("a.tiff", "L", {"compression": "tiff_lzw"}, 0),
        ("a.tiff", "RGBA", {"compression": "tiff_adobe_deflate"}, 0),
        ("a.tiff", "1", {"compression": "group4"}, 0),
        ("a.tiff", "RGB", {"compression": "jpeg", "quality": 95}, 3),
        ("a.tiff", "CMYK", {"compression": "packbits"}, 1),
    ],
)
def test_a_picture_is_seen_as_pillow_shows_it(name, mode, options, limit, trainer, tmp_path):
    image = (
        Image.fromarray(random.integers(60, 200, (2, 2, 3), np.uint8))
        .resize((24, 16))
        .convert(mode)
    )
    image.save(tmp_path / name, **options)
    expected = np.array(image.convert("RGB")).transpose(2, 0, 1).ravel()
    assert np.abs(seen(trainer, tmp_path, "3:16:24", name) - expected).mean() <= limit


@pytest.mark.parametrize(
    ("name", "channels", "limit"),
    [
        ("a.flac", 1, 1e-4),
        ("a.FLAC", 2, 1e-4),
        ("a.mp3", 1, 0.02),
        ("a.mp3", 2, 0.02),
        ("a.ogg", 2, 0.02),
    ],
)
def test_a_clip_is_heard_whole_and_in_its_place(name, channels, limit, trainer, attempt, tmp_path):
    tone = 0.5 * np.hanning(16000) * np.sin(np.cumsum(np.linspace(0.05, 0.3, 16000)))
    soundfile.write(tmp_path / name, np.stack([tone] * channels, 1), 16000)
    assert np.abs(seen(trainer, tmp_path, "16000", name) - tone).mean() < limit
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:60])
    assert name in attempt("predict", "model.ini", name).stderr


def test_opus_is_refused_by_name(attempt, tmp_path):
    soundfile.write(tmp_path / "a.ogg", np.zeros(16000), 16000, subtype="OPUS")
    (tmp_path / "model.ini").write_text("[Model]\n[x]\ntype = identity\ninput_shape = 16000\n")
    assert "it is Opus" in attempt("predict", "model.ini", "a.ogg").stderr


def test_a_tiff_with_a_palette_is_refused_by_name(attempt, tmp_path):
    Image.new("P", (4, 4)).save(tmp_path / "a.tif")
    (tmp_path / "model.ini").write_text("[Model]\n[x]\ntype = identity\ninput_shape = 3:4:4\n")
    assert "save it as grey or RGB" in attempt("predict", "model.ini", "a.tif").stderr
