import os
import socket
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.cli.files import pixels_of, write_png, write_tiff
from tests.io.datasets import blob, photo, serving, write_archive

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def address():
    """Its workers start in another folder than the tests run in."""
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        yield cluster.scheduler_address


def test_a_cluster_gives_the_local_result(cli, photos, address):
    grey = photos["a"][:1]
    write_png("photos/0.png", grey)
    record = cli("fit", "photos", "--json", "--scheduler", address).json
    pixels = pixels_of([grey.repeat(3, 0), *photos.values()])
    assert record["images"] == 5
    assert_allclose([record["mean"], record["std"]], [pixels.mean(1), pixels.std(1)], rtol=1e-12)
    assert cli("fit", "photos", "--scheduler", address) == cli("fit", "photos")


def test_bad_files_are_reported_by_the_client(cli, photos, address):
    Path("photos/0.png").touch()
    assert "0.png" in cli("fit", "photos", "--scheduler", address).error
    arguments = ("fit", "photos", "missing.png", "--skip-errors", "--json")
    remote, local = cli(*arguments, "--scheduler", address), cli(*arguments)
    assert remote.json["images"] == 4
    assert remote.json["skipped_paths"] == ["missing.png", f"photos{os.sep}0.png"]
    assert remote.err == local.err


def test_mixed_depths_are_named(cli, photos, address):
    write_png("photos/z.png", photos["a"][:1].astype("uint16"))
    error = cli("fit", "photos", "--scheduler", address).error
    assert all(words in error for words in ("a.png", "z.png", "--max-value auto")), error


def test_an_unreachable_scheduler(cli, photos, monkeypatch):
    monkeypatch.setattr("imgnorm._cli.cluster.CONNECT_SECONDS", 0.5)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        error = cli("fit", "photos", "--scheduler", address).error
    assert f"Cannot reach a Dask scheduler at {address}" in error


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["zip", "tar", "tar.gz"])
def test_archives_urls_bands_masks_and_samples(cli, rng, address, kind):
    X = [photo(rng, 2) // np.uint8([[[1]], [[4]]]) for _ in range(6)]
    labels = [blob(rng) for _ in range(6)]
    write_archive(f"x.{kind}", {f"{n}_B{c}.png": X[n][[c]] for n in range(6) for c in (0, 1)})
    write_archive("y.zip", {f"{n}_mask.png": labels[n] for n in range(6)})
    pixels = pixels_of(X)[:, pixels_of(labels)[0] > 0]
    with serving(Path.cwd()) as url:
        for root in ("", f"{url}/"):
            fit = ("fit", f"{root}x.{kind}", "--bands", "B0,B1", "--mask", f"{root}y.zip", "--json")
            assert_allclose(cli(*fit, "--scheduler", address).json["std"], pixels.std(1))
    fit = ("fit", f"x.{kind}", "--sample", 5, "--percentiles", 1, 99)
    assert "--bands" in cli(*fit[:2], "--scheduler", address).error
    fit += ("--bands", "B0,B1")
    assert cli(*fit).text
    assert cli(*fit, "--scheduler", address) == cli(*fit)


def test_groups_on_a_cluster(cli, photos, address):
    groups = cli("fit", "photos", "--by", "(cats|dogs|/a)", "--json", "--scheduler", address).json
    cats = pixels_of([photos["cats/b"], photos["cats/old/c [1]"]])
    assert [group["group"] for group in groups["groups"]] == ["/a", "cats", "dogs"]
    assert_allclose(groups["groups"][1]["std"], cats.std(1))


def test_a_mismatch_on_a_worker_reaches_the_client(cli, address):
    write_tiff("a.tif", np.int16([[[-9999, 3]]]))
    fit = ("fit", "a.tif", "--json", "--scheduler", address)
    assert "pass --nodata -9999." in cli(*fit).error
    outcome = cli(*fit, "--on-mismatch", "warn")
    assert outcome.json["mean"] == [-4998] and "pass --nodata -9999." in outcome.err


def test_masks_are_paired_and_skipped_as_in_a_local_fit(cli, rng, address):
    for number in range(3):
        write_png(f"x/s2_{number}.png", photo(rng))
        write_png(f"y/lbl_{number}.png", blob(rng))
    Path("y/lbl_1.png").write_bytes(b"")
    fit = ("fit", "x", "--mask", "y", "--json", "--skip-errors")
    remote, local = cli(*fit, "--scheduler", address), cli(*fit)
    assert remote.json["skipped_paths"] == [f"y{os.sep}lbl_1.png"] and remote.json["images"] == 2
    assert f"Skipped y{os.sep}lbl_1.png" in remote.err
    assert_allclose(remote.json["std"], local.json["std"])
