"""DICOM, against pydicom's own decoders and against figures recorded from SimpleITK."""

import sys
import traceback
import tracemalloc
import warnings
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate
from pydicom.pixels import apply_color_lut, apply_modality_lut

from imgnorm._io import ImageFiles, ImageReadError, read_image
from tests.io.samples import assert_same, noise

SHIPPED = Path(pydicom.__file__).parent / "data/test_files"
MR_TWINS = ["", "_RLE", "_bigendian", "_implicit", "_padded", "_jp2klossless", "_jpeg_ls_lossless"]
# The shape, mean and std by SimpleITK 2.6. pydicom alone cannot decode most of these.
RECORDED = {
    "CT_small.dcm": ((1, 128, 128), -119.0739, 379.7570),
    "dicomdirtests/77654033/CR1/6154": ((1, 16, 16), 1274.7056, 96.5264),
    "SC_rgb_jpeg_gdcm.dcm": ((3, 100, 100), 127.7000, 102.8251),
    **{f"MR_small{twin}.dcm": ((1, 64, 64), 518.8813, 409.1371) for twin in MR_TWINS},
    "GDCMJ2K_TextGBR.dcm": ((3, 400, 400), 124.4359, 36.0134),
    "JPEG-lossy.dcm": ((1, 1024, 256), 14.3700, 21.6149),
    "JPGExtended.dcm": ((1, 1024, 256), 14.3700, 21.6149),
    "JPEGLSNearLossless_08.dcm": ((1, 45, 10), 55.5556, 80.4655),
    "JPEGLSNearLossless_16.dcm": ((1, 50, 10), 12014.5000, 20521.3467),
    "SC_rgb_jls_lossy_line.dcm": ((3, 100, 100), 128.0000, 102.6450),
    "SC_rgb_jls_lossy_sample.dcm": ((3, 100, 100), 128.0000, 102.6450),
}
BROKEN = {
    "JPEG2000-embedded-sequence-delimiter.dcm": "a frame does not decode",
    "MR_truncated.dcm": "truncated.*8,130 of 8,192",
    "badVR.dcm": "NumberOfFrames",
    "meta_missing_tsyntax.dcm": "Rows",
    "nested_priv_SQ.dcm": "Rows",
    "no_meta.dcm": "not a JPEG",  # It starts with a stray byte.
    "rtplan_truncated.dcm": "truncated",
}


def scan(stored, space="MONOCHROME2", bits=12, **fields):
    dataset = Dataset()
    dataset.set_pixel_data(stored, space, bits)
    dataset.update({"SOPClassUID": uid.CTImageStorage, "PatientName": "Doe^Jane", **fields})
    return dataset


def item(**fields):
    dataset = Dataset()
    dataset.update(fields)
    return [dataset]


@pytest.fixture
def saved(tmp_path):
    def save(dataset):
        dataset.save_as(tmp_path / "scan", enforce_file_format=True)
        return tmp_path / "scan"

    return save


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", RECORDED)
def test_recorded_figures(name):
    shape, *figures = RECORDED[name]
    image = read_image(SHIPPED / name)
    assert (image.shape, image.dtype) == (shape, np.uint8 if len(image) == 3 else np.float32)
    assert [image.mean(dtype=float), image.std(dtype=float)] == pytest.approx(figures, abs=1e-4)


def by_pydicom(dataset):
    pixels, space = dataset.pixel_array, dataset.PhotometricInterpretation
    if space == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, dataset) >> 8
    elif space == "MONOCHROME1":
        pixels = 2**dataset.BitsStored - 1 - pixels
    if space.startswith("MONOCHROME"):
        return apply_modality_lut(pixels, dataset)[None] * dataset.get("DoseGridScaling", 1)
    return np.moveaxis(pixels, -1, 0)


@pytest.mark.filterwarnings("ignore::UserWarning:pydicom")
def test_every_file_of_pydicom_is_read_rightly_or_refused_with_its_cause():
    paths = [path for path in SHIPPED.rglob("*") if path.suffix in ("", ".dcm") and path.is_file()]
    n_read = 0
    for path in paths:
        name = path.relative_to(SHIPPED).as_posix()
        if name in RECORDED or path.name == "README":
            continue
        if name in BROKEN or "PixelData" not in (dataset := pydicom.dcmread(path, force=True)):
            with pytest.raises(ImageReadError, match=BROKEN.get(name, "without pixels")):
                read_image(path)
        else:
            np.testing.assert_allclose(read_image(path), by_pydicom(dataset), 1e-7, err_msg=name)
            n_read += 1
    assert n_read > 60


def test_signed_monochrome1_is_inverted_as_itk_does(saved):
    stored = noise(5, 6, dtype="i2") >> 4
    path = saved(scan(stored, "MONOCHROME1", RescaleSlope=2, RescaleIntercept=-5))
    assert_same(read_image(path), ((-1 - stored[None]) * 2 - 5).astype("f4"))


def test_enhanced_image_is_rescaled_frame_by_frame(saved):
    stored = noise(2, 5, 6, dtype="u2") >> 4

    def group(slope):
        rescaling = item(RescaleSlope=slope, RescaleIntercept=-1024)
        return item(PixelValueTransformationSequence=rescaling)

    shared = read_image(saved(scan(stored, SharedFunctionalGroupsSequence=group(2))))
    assert_same(shared, (stored[None] * 2.0 - 1024).astype("f4"))
    each = read_image(saved(scan(stored, PerFrameFunctionalGroupsSequence=group(1) + group(3))))
    assert_same(each, (stored[None] * [[[1.0]], [[3.0]]] - 1024).astype("f4"))


@pytest.mark.parametrize("space", ["MONOCHROME1", "MONOCHROME2"])
def test_modality_table_is_applied_to_stored_values(saved, space):
    stored, table = noise(5, 6, dtype="u2") % 4, np.array([7, 70, 700, 7000], "<u2")
    (lookup,) = item(LUTDescriptor=[4, 0, 16])
    lookup.add_new("LUTData", "OW", table.tobytes())
    path = saved(scan(stored, space, ModalityLUTSequence=[lookup]))
    assert_same(read_image(path), table[stored][None].astype("f4"))


@pytest.mark.parametrize("dtype", ["u2", "i2"])
@pytest.mark.parametrize("syntax", [uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_compressed_frames_are_a_volume(saved, syntax, dtype):
    stored = noise(3, 20, 30, dtype=dtype) >> 4
    encode = {
        uid.JPEGLosslessSV1: lambda frame: imagecodecs.jpeg8_encode(
            frame.view("u2") & 4095, lossless=True, bitspersample=12
        ),
        uid.JPEGLSLossless: lambda frame: imagecodecs.jpegls_encode(frame.view("u2")),
        uid.JPEG2000Lossless: lambda frame: imagecodecs.jpeg2k_encode(frame, 0, codecformat="j2k"),
    }[syntax]
    dataset = scan(stored, PixelData=encapsulate([encode(frame) for frame in stored]))
    dataset.file_meta.TransferSyntaxUID = syntax
    assert_same(read_image(saved(dataset)), stored[None].astype("f4"))


def test_old_file_without_a_preamble_is_read(tmp_path):
    dataset = scan(noise(5, 6, dtype="u2") >> 4, ImageType="ORIGINAL")
    del dataset.file_meta
    dataset.save_as(tmp_path / "old", implicit_vr=True)
    assert_same(read_image(tmp_path / "old"), (noise(1, 5, 6, dtype="u2") >> 4).astype("f4"))


def test_video_is_not_called_damaged(saved):
    dataset = scan(noise(4, 4, 3), "RGB", 8, PixelData=encapsulate([b"video!"]))
    dataset.file_meta.TransferSyntaxUID = uid.MPEG2MPML
    with pytest.raises(ImageReadError, match="scan: its compression, MPEG2"):
        read_image(saved(dataset))


@pytest.mark.parametrize("name", ["MR_small_implicit", "MR_small_RLE", "JPGExtended", "image_dfl"])
def test_truncated_file_is_refused_by_name(tmp_path, name):
    data = (SHIPPED / f"{name}.dcm").read_bytes()
    for length in range(501, len(data) - 200, 212):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(ImageReadError, match="cut: it is truncated"):
            read_image(tmp_path / "cut")


def test_huge_image_is_refused_from_its_header_alone(saved):
    path = saved(scan(noise(4, 4, dtype="u2") >> 4, Rows=60000, Columns=60000))
    with pytest.raises(ImageReadError, match="scan.*14,400,000,000 bytes.*max_bytes"):
        read_image(path)


@pytest.mark.parametrize("options", [{}, {"rescale": True}])
def test_a_dose_is_in_gray(options):
    assert read_image(SHIPPED / "rtdose.dcm", **options).mean() == pytest.approx(1.013273)


@pytest.mark.parametrize("tag", [0x00091001, 0x7FE00010, 0x7FE11001])
def test_a_deflated_file_is_unpacked_only_up_to_the_limit(saved, tag):
    dataset = scan(noise(4, 4, dtype="u2") >> 4)
    dataset.add_new(tag, "OB", bytes(40 << 20))
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    path = saved(dataset)
    tracemalloc.start()
    try:
        with pytest.raises(ImageReadError, match="scan: it unpacks to more.*max_bytes"):
            ImageFiles(path.parent, max_bytes=10**6)[0]
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()
    assert read_image(path, max_bytes=10**8).shape == (1, 4, 4)


def test_no_damage_puts_a_person_in_a_message(saved, caplog):
    person = {"PatientID": "Doe7", "ReferringPhysicianName": "Doe", "RequestingPhysician": "Doe"}
    person["SpecificCharacterSet"] = "ISO_IR 100"
    path = saved(scan(noise(4, 4, dtype="u2") >> 4, RescaleSlope=1, RescaleIntercept=0, **person))
    data, said = path.read_bytes(), []
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for position in range(132, len(data)):
            for byte in (b"\x7e", b"\xfe"):
                path.write_bytes(data[:position] + byte + data[position + 1 :])
                try:
                    read_image(path)
                except ImageReadError as error:
                    said += traceback.format_exception(error, limit=0)
    said += [str(warning.message) for warning in warned] + caplog.messages
    assert said and not [text for text in said if "Doe" in text]


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(ImageReadError, match=r"CT_small.dcm.*\[medical\]"):
        read_image(SHIPPED / "CT_small.dcm")


@pytest.mark.parametrize(("text", "slope"), [(b"2.5\0", 2.5), (b"    ", 1), (b"0.0 ", 1)])
def test_slope_as_scanners_write_it(saved, text, slope):
    stored = noise(5, 6, dtype="u2") >> 4
    path = saved(scan(stored, RescaleSlope="7.5", RescaleIntercept=-10))
    path.write_bytes(path.read_bytes().replace(b"7.5 ", text))
    assert_same(read_image(path), (stored[None] * float(slope) - 10).astype("f4"))


@pytest.mark.parametrize(("bits", "dtype"), [(8, "u1"), (8, "<u2"), (16, "<u2")])
def test_palette_of_either_depth(saved, bits, dtype):
    indices, palette = noise(5, 6), noise(3, 256)
    dataset = scan(indices, "PALETTE COLOR", 8)
    for name, entries in zip(("Red", "Green", "Blue"), palette, strict=True):
        stored = (entries.astype("u2") << (bits - 8)).astype(dtype)
        dataset.add_new(f"{name}PaletteColorLookupTableDescriptor", "US", [256, 0, bits])
        dataset.add_new(f"{name}PaletteColorLookupTableData", "OW", stored.tobytes())
    assert_same(read_image(saved(dataset)), palette[:, indices])


def test_missing_frame_is_named(saved):
    stored = noise(3, 20, 30, dtype="u2") >> 4
    dataset = scan(stored, PixelData=encapsulate([*map(imagecodecs.jpegls_encode, stored[:2])]))
    dataset.file_meta.TransferSyntaxUID = uid.JPEGLSLossless
    with pytest.raises(ImageReadError, match="scan.*fewer frames than it declares"):
        read_image(saved(dataset))
