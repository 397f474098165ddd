"""Deciding whether a file that has its picture in its alpha is typical of its folder.

A folder of glyphs is all blank once alpha is dropped, so it has to stop. One silhouette among
thousands of sprites changes next to nothing, and must not hold up the rest.
"""

from dataclasses import replace

from imgnorm._core.messages import Cure, ForPython, Message
from imgnorm._io.image_files import ImageFiles
from imgnorm._io.read import DRAWN_IN_ALPHA, ReadOptions
from imgnorm._io.survey.catalogue import evenly_spread

# With these two, a folder stops if two of the probes are drawn in alpha, but not if one is.
_N_PROBES = 40
_MIN_SHARE = 0.05


def alpha_caveat_for(files: ImageFiles, options: ReadOptions) -> Message | None:
    """Return a caveat whose cure suits the whole listing, or None if such files are rare in it."""
    keeping_alpha = replace(options, alpha="keep")
    n_drawn = 0
    n_channels = []  # Of each probe without its alpha.
    all_have_alpha = True
    for path in evenly_spread(files._listing.paths, _N_PROBES):
        try:
            image = files._decode(path, options, options.check_size)
            with_alpha = files._decode(path, keeping_alpha, options.check_size)
        except OSError:
            continue  # The fit will report this file, or skip it, as on_error says.
        n_channels.append(len(image.pixels))
        if image.caveat and image.caveat.startswith(DRAWN_IN_ALPHA):
            n_drawn += 1
        if len(with_alpha.pixels) == len(image.pixels):
            all_have_alpha = False
    if n_drawn < _MIN_SHARE * len(n_channels):
        return None

    finding = (
        f"{DRAWN_IN_ALPHA}, which would be lost. That is so of {n_drawn} of the "
        f"{len(n_channels)} files that were looked at."
    )
    if not all_have_alpha:
        cure = (
            " Others have no alpha to keep. Save such files on a background, or to leave them out, "
        )
        return Message(finding, cure, Cure("exclude"), ForPython(" to ImageFiles"), ".")
    keep = Message(" To use the alpha of every file, ", Cure("alpha", "keep"))
    if len(set(n_channels)) > 1:
        keep = Message(keep, " and, as only some are grey, ", Cure("mode", "RGB"))
    return Message(finding, keep, ForPython(" to ImageFiles"), ".")
