"""``imgnorm apply``: choosing a converter for each file, and writing the results."""

from argparse import Namespace
from collections.abc import Container
from contextlib import closing
from pathlib import Path

import numpy as np
from sklearn.utils.validation import check_is_fitted

from imgnorm import GroupedNormalizer
from imgnorm._backends.cpu.threads import default_thread_count
from imgnorm._cli.converter import Converter, copy_with
from imgnorm._cli.inputs import list_files, open_normalizer
from imgnorm._cli.messages import counted, progress_bar
from imgnorm._cli.output_folder import all_or_none, check_spares_inputs
from imgnorm._cli.result_names import result_names
from imgnorm._core.messages import Cure, Message, message_of, report
from imgnorm._core.spellings import Spellings
from imgnorm._engine.groups import Label
from imgnorm._estimators.base import Transformer
from imgnorm._formats.atomic import local_path
from imgnorm._io import Declared, check_files, decode_files, every_file, stored_order, subset
from imgnorm._io.georeferencing import positions_outside_tags
from imgnorm._io.names import shown
from imgnorm._io.result_notes import Note, read_notes
from imgnorm._io.writers import Result, write_result
from imgnorm._sources.groups import groups_in_paths

# By the label of the group. The converter under None serves every file that has no other.
Converters = dict[Label | None, Converter]


def run(options: Namespace) -> str:
    """Write a result for every file, and return the text to print."""
    normalizer = open_normalizer(options)
    output = local_path(options.output).expanduser()
    if options.inverse and not hasattr(normalizer, "inverse_transform"):
        raise ValueError(f"A {type(normalizer).__name__} has no inverse. Leave out --inverse.")
    converters = _make_converters(normalizer, options)
    settings = next(iter(converters.values())).formula.options  # All groups have the same.

    # Check all that can be checked before the first image is decoded.
    files = list_files(options)
    names = result_names(options.paths, files.paths)
    check_spares_inputs((output / name for name in names.values()), every_file(files))
    files = subset(files, list(names))
    notes = read_notes(files)
    chosen = _choose_converters(normalizer, converters, files.paths, notes, options)
    check_files(files, settings.on_mismatch)
    positions = positions_outside_tags(files, settings.on_mismatch)

    images = decode_files(
        files, default_thread_count(), piecewise=False, order=stored_order(files), options=settings
    )
    with (
        all_or_none(output, list(names.values()), overwrite=options.overwrite) as transaction,
        closing(images),
        progress_bar("Writing", len(files)) as bar,
    ):
        for path, image, declared in images:
            assert isinstance(image, np.ndarray)  # Nothing is skipped, or read in pieces.
            if positions.get(path):
                declared = declared._replace(geotags=positions[path])
            note = notes.get(path, Note()) if options.inverse else None
            result = _convert(chosen[path], image, declared, path, names[path], note)
            with transaction.staging(names[path]) as staged:
                write_result(staged, result)
            bar.update()
    return f"Wrote {counted(len(files), 'image')}"


def _convert(
    converter: Converter,
    image: np.ndarray,
    declared: Declared,
    path: str,
    result_name: Path,
    note: Note | None,
) -> Result:
    """Normalise an image, or restore it if its note is given. Every error names the file."""
    try:
        converter.check(image, declared, path, result_name)
        if note is None:
            return converter.normalise(image, declared, path)
        return converter.restore(image, declared, note)
    except ValueError as error:
        subject = "" if shown(path) in str(error) else f"{path}: "
        raise ValueError(Message(subject, message_of(error))) from error


def _make_converters(normalizer: Transformer, options: Namespace) -> Converters:
    """Make a converter for each group, or a single one for a normaliser without groups."""
    if not isinstance(normalizer, GroupedNormalizer):
        if options.by:
            raise ValueError(f"{options.source} has no groups. Leave out --by, or give it to fit.")
        return {None: Converter(normalizer, options.on_mismatch)}

    check_is_fitted(normalizer)
    # Parameters that were set after the fit are on the inner normaliser, not on its fitted copies.
    parameters = normalizer.normalizer.get_params(deep=False)
    converters: Converters = {}
    for label, member in normalizer.normalizers_.items():
        converters[label] = Converter(copy_with(member, **parameters), options.on_mismatch)
    if normalizer.unknown == "pooled":
        converters[None] = Converter(normalizer.pooled_, options.on_mismatch)
    return converters


def _choose_converters(
    normalizer: Transformer,
    converters: Converters,
    paths: list[str],
    notes: dict[str, Note],
    options: Namespace,
) -> dict[str, Converter]:
    """Return the converter of each path, having checked the files that ``apply`` wrote."""
    by_fingerprint = {converter.fingerprint: converter for converter in converters.values()}
    on_mismatch = next(iter(converters.values())).formula.options.on_mismatch
    report(on_mismatch, _misused_result(notes, by_fingerprint, inverse=options.inverse))
    if not isinstance(normalizer, GroupedNormalizer):
        return dict.fromkeys(paths, converters[None])

    chosen = {}
    if options.inverse:
        # A result knows its group by the fingerprint, wherever it has been moved since.
        for path, note in notes.items():
            if note.normalizer in by_fingerprint:
                chosen[path] = by_fingerprint[note.normalizer]
    others = [path for path in paths if path not in chosen]
    if others:
        labels = _fitted_groups(normalizer, others, options.by or normalizer.by)
        for path, label in zip(others, labels, strict=True):
            chosen[path] = converters[label]
    return chosen


def _fitted_groups(
    normalizer: GroupedNormalizer, paths: list[str], by: object
) -> list[Label | None]:
    """Return the group of each path, or None where the pooled statistics stand in for it."""
    if not isinstance(by, str):
        cause = f"The normaliser does not say how to find the group of {paths[0]}. To say so, "
        raise ValueError(Message(cause, Cure("by", "folder"), ", or --by with a pattern."))

    # A path gives text, but groups that were fitted in Python may be integers.
    labels: dict[Label, Label | None] = {str(label): label for label in normalizer.groups_}
    spellings = Spellings(labels)
    found = [spellings.match(text) for text in groups_in_paths(paths, by)]
    for path, text in zip(paths, found, strict=True):
        if text in labels:
            continue
        try:
            # Transforming no images asks the normaliser whether it takes this unknown group.
            normalizer.transform([], groups=text)
        except ValueError as error:
            cause = f"{path} is in group {text!r}. "
            raise ValueError(Message(cause, message_of(error))) from None
        labels[text] = None
    return [labels[text] for text in found]


def _misused_result(
    notes: dict[str, Note], fingerprints: Container[str], *, inverse: bool
) -> str | None:
    """Describe the first earlier result that this run would convert wrongly, if there is one."""
    for path, note in notes.items():
        is_normalised = note.origin is not None
        if is_normalised and not inverse:
            return f"{path} is normalised already. To undo that instead, pass --inverse."
        if inverse and not is_normalised:
            return f"{path} is restored already. Give --inverse the normalised files."
        if inverse and note.normalizer and note.normalizer not in fingerprints:
            return f"{path} was written with another normaliser. Give the one that wrote it."
    return None
