"""Files that exceed a limit, read by a subprocess with limited memory and CPU time."""

import gzip
import json
import re
import struct
import subprocess
import sys
import tarfile
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from PIL import Image

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="requires Linux resource limits")

READER_SCRIPT = """
import json, resource, sys
from pathlib import Path
from clipld.config.parsing import build_config
from clipld.config.schema import SourceConfig, TrainConfig
from clipld.data.images import decode_image
from clipld.data.skipped import SkipLog
from clipld.data.sources import read_dataset
from clipld.errors import InputError

data_bytes = int(Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (data_bytes + (2 << 30),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
errors = {}
for name in sys.argv[1:]:
    try:
        if name.endswith(".png"):
            errors[name] = str(decode_image(Path(name)))
        elif name.endswith(".yaml"):
            build_config(TrainConfig, {"config": name})
        else:
            read_dataset(str(Path(name).absolute()), "--train-data", SourceConfig(), SkipLog(0))
    except InputError as error:
        errors[name] = str(error)
print(json.dumps(errors))
"""

EXPECTED_ERRORS = {
    "pixels.png": "160,000,000 pixels",
    "more pixels.png": "160,000,000 pixels",
    "narrow.png": "1,000 to 1",
    "159 megapixels.png": "mode=RGB size=3150x3150",  # within the limit
    "caption.csv": "caption .* limit of 32 KB",
    "row.csv": "row is over the limit of 4 MB",
    "row.jsonl": "line 1 is .* over the limit of 4 MB",
    "nested.jsonl": "nested too deeply",
    "huge.json": "limit of 1 GB",
    "repeated.parquet": "limit of 32 KB",
    "sidecar": "limit of 4 MB",
    "member.tar": "limit of 256 MB",
    "member.tgz": "limit of 256 MB",
    "header.tar": "header is .* over the limit",
    "s{0..99999999999}.tar": "1,000,000 files",
    "s" + "{a..z}" * 8: "1,000,000 files",
    "large.yaml": "limit of 256 KB",
    "deep.yaml": "nested too deeply",
    "aliases.yaml": "takes one value|not a flag",
}


def write_png_with_declared_size(width, height, file):
    Image.new("L", (1, 1)).save(file)
    data = file.read_bytes()
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    file.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def make_tar_header(size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo("0.jpg")
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT) + bytes(1 << 20)


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    root = tiny.write_class_directories(tmp_path_factory.mktemp("limits"), images_per_class=1)
    write_png_with_declared_size(13_000, 13_000, root / "pixels.png")
    write_png_with_declared_size(99_000, 99_000, root / "more pixels.png")
    Image.new("1", (12_600, 12_600)).save(root / "159 megapixels.png", transparency=0)
    Image.new("L", (1, 200_000)).save(root / "narrow.png")
    for name, size in (("caption", 40_000), ("row", 20 << 20)):
        (root / f"{name}.csv").write_text(f"image,text\nred/0.png,{'x' * size}\nblue/0.png,b\n")
    (root / "row.jsonl").write_text(json.dumps({"image": "red/0.png", "text": "x" * (20 << 20)}))
    (root / "nested.jsonl").write_text('{"text":' + "[" * 100_000)
    with (root / "huge.json").open("wb") as file:
        file.write(b'[{"image":')
        file.truncate((1 << 30) + 1)
    captions = pa.DictionaryArray.from_arrays([0] * 100_000, ["x" * (1 << 20)])
    table = pa.table({"image": ["red/0.png"] * 100_000, "text": captions})
    pq.write_table(
        table, root / "repeated.parquet", store_schema=False, dictionary_pagesize_limit=1 << 24
    )
    (root / "sidecar").mkdir()
    (root / "sidecar/0.png").touch()
    (root / "sidecar/0.txt").write_text("x" * (5 << 20))
    (root / "member.tar").write_bytes(make_tar_header(50 << 30))
    (root / "member.tgz").write_bytes(gzip.compress(make_tar_header(50 << 30)))
    (root / "header.tar").write_bytes(make_tar_header(50 << 30, tarfile.XHDTYPE))
    (root / "large.yaml").write_text("# padding\n" * 100_000)
    (root / "deep.yaml").write_text("lr: " + "[" * 100_000)
    aliases = [f"k{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 30)]
    (root / "aliases.yaml").write_text("\n".join(["prompt: &a0 ['{}']", *aliases, "lr: *a29"]))
    command = [sys.executable, "-c", READER_SCRIPT, *EXPECTED_ERRORS]
    process = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, timeout=120, check=True)
    return json.loads(process.stdout)


@pytest.mark.parametrize("name", EXPECTED_ERRORS, ids=lambda name: name[:24])
def test_error_names_exceeded_limit(errors, name):
    assert re.search(EXPECTED_ERRORS[name], errors[name])
    assert len(errors[name]) < 1000
