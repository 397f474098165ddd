"""Writing small datasets as people have them: in trees, in archives, and behind a server."""

import io
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from PIL import Image


def photo(rng, channels=3, size=(24, 32)):
    return rng.integers(30, 256, (channels, *size), np.uint8)


def blob(rng, value=255, size=(24, 32)):
    mask = np.zeros((1, *size), np.uint8)
    top, left = rng.integers(0, 10, 2)
    mask[:, top : top + 10, left : left + 14] = value
    return mask


def encode(image, extension="png", palette=None):
    picture = Image.fromarray(image[0] if len(image) == 1 else np.moveaxis(image, 0, -1))
    if palette is not None:
        picture.putpalette(palette)
    file = io.BytesIO()
    picture.save(file, Image.registered_extensions()[f".{extension.lower()}"], optimize=False)
    return file.getvalue()


def write_tree(root, files, palette=None):
    """``files`` maps names to arrays or bytes."""
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        is_array = isinstance(content, np.ndarray)
        path.write_bytes(encode(content, path.suffix[1:], palette) if is_array else content)
    return root


def write_archive(path, files):
    contents = {name: encode(x) if isinstance(x, np.ndarray) else x for name, x in files.items()}
    if str(path).endswith(".zip"):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in contents.items():
                archive.writestr(name, content)
        return path
    compression = {".tar": "", ".tgz": "gz"}.get(Path(path).suffix, Path(path).suffix[1:])
    with tarfile.open(path, f"w:{compression}") as archive:
        for name, content in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def opened(*paths):
    """As Pillow decodes them."""
    images = [np.atleast_3d(np.array(Image.open(path))) for path in paths]
    return np.moveaxis(np.stack(images), -1, 1)


class _Handler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@contextmanager
def serving(folder):
    """Yield the address of a server on the loopback interface."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
