""".npy files and a reader's arrays are in the order of the layout, or else the call stops."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from imgnorm import ImageFiles, PerImageNormalizer, ZNormalizer, read_image
from tests.io.datasets import blob, write_tree

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SOURCES = {
    "folder": lambda folder: folder,
    "reader": lambda folder: ImageFiles(folder, reader=np.load),
    "records": lambda folder: [{"image": path} for path in sorted(folder.iterdir())],
}


def save_each(folder, arrays):
    folder.mkdir(exist_ok=True)
    for number, array in enumerate(arrays):
        np.save(folder / f"{number}.npy", array)
    return folder


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ("NCT", (80, 50)),
        ("NTC", (50, 80)),
        ("NCT", (3, 50)),
        ("NCFT", (2, 40, 50)),
        ("NCHW", (3, 20, 30)),
        ("NHWC", (20, 30, 3)),
        ("NHWC", (32, 32, 200)),
        ("NCDHW", (2, 6, 20, 30)),
        ("NDHWC", (6, 20, 30, 2)),
        ("NCXYZ", (2, 6, 20, 30)),
    ],
)
def test_arrays_are_in_the_order_of_the_layout(tmp_path, rng, source, layout, shape):
    X = rng.normal(5, 2, (3, *shape))
    others = tuple(axis for axis, letter in enumerate(layout) if letter != "C")
    given = SOURCES[source](save_each(tmp_path, X))
    norm = ZNormalizer(layout=layout).fit(given)
    assert_allclose(norm.mean_, X.mean(others))
    if source != "records":
        expected = (X - X.mean(others, keepdims=True)) / X.std(others, keepdims=True)
        assert_allclose(norm.transform(given), expected, atol=1e-5)


def test_spectrograms_may_have_any_lengths_and_byte_orders(tmp_path, rng):
    clips = [rng.normal(size=(80, length)) for length in (3, 80, 200)]
    save_each(tmp_path, [clips[0], clips[1].astype(">f8"), np.asfortranarray(clips[2])])
    assert_allclose(ZNormalizer(layout="NCT").fit(tmp_path).mean_, np.hstack(clips).mean(1))
    offset, _ = PerImageNormalizer(layout="NCT").statistics(tmp_path)
    assert_allclose(offset, [clip.mean(1) for clip in clips], atol=1e-6)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("layout", "shape", "cure", "n_channels"),
    [
        ("NCHW", (20, 30, 3), "NHWC", 3),
        ("NHWC", (3, 20, 30), "NCHW", 3),
        ("NHWC", (200, 32, 32), "NCHW", 200),
        ("NCDHW", (6, 20, 30, 2), "NDHWC", 2),
        ("NCDHW", (10, 20, 30), "NDHW", 1),
    ],
)
def test_another_order_stops_and_its_cure_works(
    tmp_path, rng, source, layout, shape, cure, n_channels
):
    given = SOURCES[source](save_each(tmp_path, rng.normal(size=(2, *shape))))
    with pytest.raises(ValueError, match=f"0.npy .*layout='{cure}'"):
        ZNormalizer(layout=layout).fit(given)
    assert len(ZNormalizer(layout=cure).fit(given).mean_) == n_channels


def test_a_doubt_about_the_order_can_be_overruled(tmp_path, rng):
    X = rng.normal(size=(2, 20, 30, 3))
    norm = ZNormalizer(on_mismatch="ignore").fit(save_each(tmp_path, X))
    assert_allclose(norm.mean_, X.mean((0, 2, 3)))


def test_bands_and_masks_follow_the_layout(tmp_path, rng):
    X = rng.integers(0, 256, (3, 24, 32, 3), np.uint8)
    labels = np.stack([blob(rng) for _ in X])
    save_each(tmp_path / "images", X)
    write_tree(tmp_path / "masks", {f"{number}.png": each for number, each in enumerate(labels)})
    with pytest.raises(ValueError, match="look like masks.*exclude='masks'"):
        ZNormalizer(layout="NHWC").fit(tmp_path)
    files = ImageFiles(tmp_path / "images", bands=[2, 0])
    norm = ZNormalizer(layout="NHWC").fit(files, mask=tmp_path / "masks")
    assert_allclose(norm.mean_, X[labels[:, 0] > 0][:, [2, 0]].mean(0))


def test_an_array_in_another_order_is_bounded_and_checked(tmp_path):
    save_each(tmp_path, [np.zeros((20, 30, 3))])
    with pytest.raises(OSError, match="max_bytes"):
        ZNormalizer(layout="NHWC").fit(ImageFiles(tmp_path, max_bytes=1000))
    (tmp_path / "0.npy").write_bytes((tmp_path / "0.npy").read_bytes()[:-8])
    with pytest.raises(OSError, match="truncated"):
        ZNormalizer(layout="NHWC").fit(tmp_path)


def test_spectrograms_with_time_first_are_told_to_change_the_layout(tmp_path, rng):
    clips = [rng.normal(size=(length, 80)) for length in (50, 60)]
    save_each(tmp_path, clips)
    with pytest.raises(ValueError, match="Channel counts differ.*'NTC'") as error:
        ZNormalizer(layout="NCT").fit(tmp_path)
    assert "RGB" not in str(error.value)
    assert_allclose(ZNormalizer(layout="NTC").fit(tmp_path).mean_, np.vstack(clips).mean(0))


def test_a_folder_of_vectors_is_told_to_add_an_axis(tmp_path, rng):
    signals = rng.normal(size=(3, 50))
    with pytest.raises(ValueError, match=r"0.npy.*two axes.*\(1, T\).*layout='NCT'"):
        ZNormalizer().fit(save_each(tmp_path, signals))
    save_each(tmp_path, signals[:, None])
    assert_allclose(ZNormalizer(layout="NCT").fit(tmp_path).mean_, [signals.mean()])


def test_opencv_as_a_reader_stops_and_its_cures_work(tmp_path):
    cv2 = pytest.importorskip("cv2")
    orange = np.full((20, 30, 3), (255, 128, 0), np.uint8)
    Image.fromarray(orange).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match="BGR"):
        read_image(tmp_path / "a.png", reader=cv2.imread)
    with pytest.raises(ValueError, match=r"BGR.*\[\.\.\., ::-1\]\.transpose\(2, 0, 1\)"):
        ImageFiles(tmp_path, reader=cv2.imread)

    for layout, reader in [
        ("NHWC", None),
        ("NHWC", lambda path: cv2.imread(path)[..., ::-1]),
        ("NCHW", lambda path: cv2.imread(path)[..., ::-1].transpose(2, 0, 1)),
    ]:
        norm = ZNormalizer(layout=layout).fit(ImageFiles(tmp_path, reader=reader))
        assert_allclose(norm.mean_, [255, 128, 0])
