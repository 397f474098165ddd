import io
import struct
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from imgnorm._formats.mean_image import is_caffe_file, read_mean_image, write_mean_image

IMAGE = np.arange(24, dtype="<f4").reshape(2, 3, 4) * 3

MXNET_V2 = struct.pack("<Iii3q", 0xF993FAC9, 0, 3, 2, 3, 4)
CAFFE_LEGACY_SHAPE = bytes.fromhex("0801 1002 1803 2004")
CAFFE_SHAPE = bytes.fromhex("3a06 0a04 01020304")
CAFFE_FLOATS = bytes.fromhex("2a60") + IMAGE.tobytes()
CAFFE_DOUBLES = bytes.fromhex("42c001") + IMAGE.astype("<f8").tobytes()


def mxnet_file(shape=MXNET_V2, type_code=0, dtype="<f4", name=b"mean_img", n_arrays=1):
    array = shape + struct.pack("<iii", 1, 0, type_code) + IMAGE.astype(dtype).tobytes()
    names = struct.pack("<QQ", 1, len(name)) + name if name else struct.pack("<Q", 0)
    return struct.pack("<QQQ", 0x112, 0, n_arrays) + array * n_arrays + names


def npy_file(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


def npy_declaring(shape):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + IMAGE.tobytes()


FILES = {
    "npy": npy_file(IMAGE),
    "npy 2.0, big-endian": npy_file(IMAGE.astype(">f8"), (2, 0)),
    "npy 3.0, Fortran": npy_file(np.asfortranarray(IMAGE), (3, 0)),
    "npy batch of one": npy_declaring((1, 2, 3, 4)),
    "mxnet oldest": mxnet_file(struct.pack("<4I", 3, 2, 3, 4)),
    "mxnet oldest, batch of one": mxnet_file(struct.pack("<5I", 4, 1, 2, 3, 4)),
    "mxnet v1": mxnet_file(struct.pack("<Ii3q", 0xF993FAC8, 3, 2, 3, 4)),
    "mxnet v2": mxnet_file(),
    "mxnet v3": mxnet_file(struct.pack("<Iii3q", 0xF993FACA, 0, 3, 2, 3, 4)),
    "mxnet unnamed": mxnet_file(name=None),
    **{
        f"mxnet {dtype}": mxnet_file(type_code=code, dtype=dtype, name=b"other")
        for code, dtype in enumerate(["<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8"])
    },
    "caffe": CAFFE_LEGACY_SHAPE + CAFFE_FLOATS,
    "caffe shape last": CAFFE_FLOATS + CAFFE_SHAPE,
    "caffe doubles": CAFFE_SHAPE + CAFFE_DOUBLES,
    "caffe unpacked": bytes.fromhex("3a06 0802 0803 0804")
    + b"".join(struct.pack("<Bf", 0x2D, value) for value in IMAGE.flat),
    "caffe legacy shape wins": bytes.fromhex("3a05 0a03 040302")
    + CAFFE_LEGACY_SHAPE
    + CAFFE_FLOATS,
    "caffe doubles win": CAFFE_SHAPE + bytes.fromhex("2a60") + bytes(96) + CAFFE_DOUBLES,
    "caffe with gradients": CAFFE_SHAPE + bytes.fromhex("3260") + bytes(96) + CAFFE_FLOATS,
}

REFUSED = {
    "the file is empty": b"",
    "zip archive": b"PK\3\4" + bytes(40),
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "type object": npy_file(np.array([[None]])),
    "type complex64": npy_file(IMAGE.astype("c8")),
    r"\(0, 0, 1\) is nan": npy_file(np.where(IMAGE == 3, np.nan, IMAGE)),
    r"\(1, 2, 3\) is inf": npy_file(np.where(IMAGE == 69, np.inf, IMAGE)),
    r"shape is \(2, 1, 3, 4\)": npy_declaring((2, 1, 3, 4)),
    r"shape is \(24,\)": npy_declaring((24,)),
    "holds no pixels": npy_declaring((-1, 3, 4)),
    "12000000000 bytes are due": npy_declaring((3, 10**5, 10**4)),
    "48 bytes follow": npy_declaring((1, 3, 4)),
    "header is damaged": b"\x93NUMPY\2\0\xff\xff\xff\xff{",
    "holds 2 arrays": mxnet_file(n_arrays=2),
    "sparse": mxnet_file(struct.pack("<Ii", 0xF993FAC9, 1)),
    "type code 12": mxnet_file(type_code=12),
    "declares 1000000000 axes": mxnet_file(struct.pack("<I", 10**9)),
    "names for one array": mxnet_file(struct.pack("<4I", 3, 1, 3, 4)),
    "96 bytes follow": CAFFE_LEGACY_SHAPE + CAFFE_FLOATS * 2,
    "4294967295 bytes are due": CAFFE_SHAPE + bytes.fromhex("2a ffffffff0f"),
    "more than 32 axes": bytes.fromhex("3a42 0a40") + b"\1" * 64,
    "more than 64 bits": b"\xff" * 64,
    "field 0": bytes(64),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("means") / "mean.bin"


def read_in_little_memory(path):
    tracemalloc.start()
    try:
        return read_mean_image(path)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2**20


@pytest.mark.parametrize("kind", FILES)
def test_every_layout_is_told_by_content_not_extension(path, kind):
    path.write_bytes(FILES[kind])
    image = read_mean_image(path)
    assert_array_equal(image, IMAGE)
    assert image.flags.writeable and image.flags.c_contiguous and image.dtype.isnative
    assert is_caffe_file(path) == kind.startswith("caffe")


def test_grey_mean_gains_a_channel_axis(path):
    path.write_bytes(npy_file(IMAGE[0]))
    assert_array_equal(read_mean_image(path), IMAGE[:1], strict=True)


@pytest.mark.parametrize("shape", [(32, 32, 3), (1, 60, 80, 1), (64, 64, 13)])
def test_channels_last_is_neither_read_nor_written(tmp_path, rng, shape):
    image, path = rng.random(shape), tmp_path / "mean.npy"
    np.save(path, image)
    for call in (lambda: read_mean_image(path), lambda: write_mean_image(path, image)):
        with pytest.raises(ValueError, match=r"mean.npy.*transpose\(2, 0, 1\)"):
            call()
    image = image.reshape(shape[-3:]).transpose(2, 0, 1)
    write_mean_image(path, image)
    assert_array_equal(read_mean_image(path), image)


@pytest.mark.parametrize("shape", [(200, 3, 3), (200, 64, 1), (22, 250, 1), (256, 8, 4)])
def test_many_channels_of_a_small_patch_are_no_mistake(tmp_path, shape):
    write_mean_image(tmp_path / "mean.nd", np.ones(shape))
    assert read_mean_image(tmp_path / "mean.nd").shape == shape


@pytest.mark.parametrize("message", REFUSED)
def test_refusal_names_the_file_and_the_cause(path, message):
    path.write_bytes(REFUSED[message])
    with pytest.raises(ValueError, match=f"mean.bin.*{message}"):
        read_in_little_memory(path)


@pytest.mark.parametrize("kind", ["npy", "mxnet oldest", "mxnet v2", "caffe", "caffe shape last"])
def test_file_cut_at_any_byte_is_refused(path, kind):
    for size in range(len(FILES[kind])):
        path.write_bytes(FILES[kind][:size])
        with pytest.raises(ValueError, match="mean.bin"):
            read_mean_image(path)


@pytest.mark.parametrize("family", ["npy", "mxnet", "caffe"])
@given(data=st.data())
def test_altered_file_gives_an_image_or_a_value_error(path, family, data):
    kind = data.draw(st.sampled_from([kind for kind in FILES if kind.startswith(family)]))
    content = bytearray(FILES[kind])
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        patch = data.draw(st.binary(max_size=8) | st.just(b"\xff\xff\xff\x7f"))
        content[start : start + data.draw(st.sampled_from([len(patch), 0, 1, 1000]))] = patch
    path.write_bytes(content)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = read_in_little_memory(path)
    except ValueError as error:
        assert "mean.bin" in str(error)
    else:
        assert image.ndim == 3 and np.isfinite(image).all() and image.nbytes < len(content)


@pytest.mark.parametrize(
    ("name", "dtype", "expected"),
    [
        ("mean.nd", "<f4", mxnet_file()),
        ("mean.bin", "u1", mxnet_file()),
        ("mean.ND", ">f8", mxnet_file(type_code=1, dtype="<f8")),
        ("mean.binaryproto", ">f4", CAFFE_LEGACY_SHAPE + CAFFE_FLOATS),
        ("mean.binaryproto", "<f8", CAFFE_LEGACY_SHAPE + CAFFE_DOUBLES),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_written_bytes_follow_the_format(tmp_path, name, dtype, expected):
    write_mean_image(tmp_path / name, np.asfortranarray(IMAGE, dtype))
    assert (tmp_path / name).read_bytes() == expected


def test_a_full_disk_keeps_the_old_npy(tmp_path, disk_with_room_for):
    write_mean_image(path := tmp_path / "mean.npy", IMAGE)
    with pytest.raises(OSError, match=r"mean\.npy"), disk_with_room_for(path.stat().st_size - 1):
        write_mean_image(path, IMAGE + 1)
    assert_array_equal(np.load(path), IMAGE)


def test_numpy_reads_the_written_npy(tmp_path):
    write_mean_image(tmp_path / "mean.npy", IMAGE.astype("u1")[None])
    assert_array_equal(np.load(tmp_path / "mean.npy"), IMAGE.astype("u1"), strict=True)


@pytest.mark.parametrize("name", ["mean.npy", "mean.nd", "mean.binaryproto"])
def test_float64_is_not_rounded(tmp_path, name):
    image = np.random.default_rng(0).random((3, 130, 5))
    write_mean_image(tmp_path / name, image)
    assert_array_equal(read_mean_image(tmp_path / name), image, strict=True)


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("mean.png", IMAGE, "Use one of .npy"),
        ("mean.nd", np.full((1, 1, 1), 2**53 + 1), "exactly"),
        ("mean.npy", IMAGE * np.nan, "is nan"),
        ("mean.npy", np.ma.masked_equal(IMAGE, 3), "masked"),
        ("mean.npy", IMAGE[:0], "shape"),
        ("mean.npy", [["1"]], "type"),
    ],
)
def test_refused_write_keeps_the_old_file(tmp_path, name, array, message):
    (tmp_path / name).write_bytes(b"old")
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        write_mean_image(tmp_path / name, array)
    assert (tmp_path / name).read_bytes() == b"old"


@pytest.mark.parametrize(
    ("name", "size", "means"),
    [
        ("imagenet_mean.binaryproto", 256, [104.0070, 116.6688, 122.6789]),
        ("bgr_224.binaryproto", 224, [103.0626, 115.9029, 123.1516]),
        ("cifar10_mean.binaryproto", 32, [125.3069, 122.9504, 113.8654]),
        ("mean_224.nd", 224, [123.1603, 115.7428, 102.7017]),
    ],
)
def test_published_means(reference_data, name, size, means):
    image = read_mean_image(reference_data / "means" / name)
    assert image.shape == (3, size, size)
    assert_allclose(image.mean((1, 2), dtype=float), means, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["mean_img_v2", "mean_img_v3", "f16_v2", "unnamed_f64_v2"])
def test_files_written_by_mxnet(reference_data, name):
    with np.load(reference_data / "mxnet-1.9.1-outputs.npz") as outputs:
        expected = outputs["X"].mean(0)
    assert_array_equal(read_mean_image(reference_data / "means" / f"{name}.nd"), expected)


@pytest.mark.parametrize("name", ["mean_img_v2.nd", "imagenet_mean.binaryproto"])
def test_rewriting_gives_the_frameworks_own_bytes(reference_data, tmp_path, name):
    original = reference_data / "means" / name
    write_mean_image(tmp_path / name, read_mean_image(original))
    assert (tmp_path / name).read_bytes() == original.read_bytes()


def test_list_of_arrays_is_not_a_mean_image(reference_data):
    with pytest.raises(ValueError, match="legacy_ndarray.v0.*holds 6 arrays"):
        read_mean_image(reference_data / "means" / "legacy_ndarray.v0")
