"""Finding the sets of files that are no images, by putting each likely set to the rules."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from imgnorm._io.exclusion import excluder
from imgnorm._io.roles import image_extension
from imgnorm._io.survey.catalogue import (
    ByTemplate,
    evenly_spread,
    hints_in,
    patterns_matching,
    template_of,
)
from imgnorm._io.survey.rules import RULES, Evidence, Pair, Rule

# These bound the work on a sound folder, which should be a small part of its fit.
_N_TEMPLATES = 96
N_SETS = 8
# Once a folder is known to be mixed there will be no fit, and a complete cure is worth more time.
_THOROUGH_FACTOR = 16

_N_PROBES = 12  # The files of a set that are decoded before it is reported.
N_REFERENCES = 3  # A mask's nearest counterparts may be other masks.
# Blank masks and files without a counterpart meet no rule, so not every probe has to.
_MIN_SHARE_OF_VERDICTS = 1 / 3
# A smaller set needs a hint in its names, as any large dataset has a few unusual images.
_MIN_SHARE = 0.05


class OddSet(NamedTuple):
    """Files that are not images like the rest."""

    pattern: str  # The value for exclude that matches them.
    names: list[str]
    rule: Rule
    pairs: list[Pair]  # Those that met the rule.


class SetSearch:
    """A search among the files that remain, which are given by their templates."""

    def __init__(self, evidence: Evidence, remaining: ByTemplate, *, is_thorough: bool) -> None:
        self._evidence = evidence
        self._remaining = remaining
        self._n_files = sum(map(len, remaining.values()))
        self._effort = _THOROUGH_FACTOR if is_thorough else 1
        self._templates = _some_templates(remaining, _N_TEMPLATES * self._effort)

    def first_odd_set(self) -> OddSet | None:
        """Return the first set that holds no images, or None if the files pass."""
        n_tried = Counter[bool]()
        for pattern, templates, is_suspect in self._candidates():
            if n_tried[is_suspect] >= N_SETS * self._effort:
                continue
            n_tried[is_suspect] += 1
            if self._is_worth_testing(pattern, templates, is_suspect):
                odd_set = self._test(pattern)
                if odd_set is not None:
                    return odd_set
        return None

    def _candidates(self) -> Iterator[tuple[str, list[str], bool]]:
        """Yield each set's pattern, its templates, and whether its name makes it a suspect.

        Sets with a hint come first, and larger sets before smaller, which makes the cure short.
        """
        sets = defaultdict(list)
        for template in self._templates:
            for pattern in dict.fromkeys(patterns_matching(template)):
                sets[pattern].append(template)
        sizes = {pattern: self._count(templates) for pattern, templates in sets.items()}
        n_files = self._count(self._templates)
        hinted = {pattern for pattern in sets if hints_in(pattern)}

        # A set of all the files has nothing to be compared with.
        seen = {tuple(self._templates)}
        for pattern in sorted(sets, key=lambda each: (each not in hinted, -sizes[each])):
            templates = sets[pattern]
            is_minor_format = _is_format(pattern) and 2 * sizes[pattern] <= n_files
            is_suspect = pattern in hinted or is_minor_format
            if not is_suspect and sizes[pattern] < _MIN_SHARE * n_files:
                continue
            if is_minor_format or tuple(templates) not in seen:
                seen.add(tuple(templates))
                yield pattern, templates, is_suspect

    def _count(self, templates: list[str]) -> int:
        """Return the number of files that have any of these templates."""
        return sum(len(self._remaining[template]) for template in templates)

    def _is_worth_testing(self, pattern: str, templates: list[str], is_suspect: bool) -> bool:
        """Tell whether a set's first file meets a rule, or any of a suspect's first three."""

        def is_member(template: str) -> bool:
            return pattern in patterns_matching(template)

        n_probes = 3 if is_suspect or self._effort > 1 else 1
        names = []
        for template in evenly_spread(templates, n_probes):
            names += evenly_spread(self._remaining[template], n_probes)
        probes = evenly_spread(names, n_probes)
        return any(self._verdict(name, is_member, is_suspect) for name in probes)

    def _test(self, pattern: str) -> OddSet | None:
        """Return the files that ``exclude=pattern`` would leave out, if they hold no images."""
        matches = excluder([pattern])
        members = {key: names for key, names in self._remaining.items() if matches(key)}
        names = [name for group in members.values() for name in group]
        is_suspect = bool(hints_in(pattern)) or _is_format(pattern)

        def verdict(name: str) -> tuple[Rule, Pair] | None:
            return self._verdict(name, members.__contains__, is_suspect)

        def is_image(name: str) -> bool:
            # A flat file that meets no rule, such as a painted label map, is no sign of an image.
            return not verdict(name) and not self._evidence.preview(name).is_flat

        probes = evenly_spread(names, _N_PROBES)
        verdicts = list(filter(None, map(verdict, probes)))
        if not verdicts or len(verdicts) < _MIN_SHARE_OF_VERDICTS * len(probes):
            return None
        # Some masks look like images, so a few exceptions are allowed, and more with a hint.
        n_allowed = len(probes) // (4 if is_suspect else 6)
        if sum(map(is_image, probes)) > n_allowed:
            return None
        # The probes may have missed a small group of images, which the cure would then lose.
        for group in evenly_spread(list(members.values()), _N_PROBES):
            if len(group) >= 3 and all(map(is_image, evenly_spread(group, 3))):
                return None

        rule = Counter(rule for rule, _ in verdicts).most_common(1)[0][0]
        odd_set = OddSet(pattern, names, rule, [pair for met, pair in verdicts if met is rule])
        return odd_set if self._has_plausible_size(odd_set) else None

    def _has_plausible_size(self, odd_set: OddSet) -> bool:
        """Tell whether a set has enough files to be more than a few unusual images."""
        n_files = len(odd_set.names)
        pair = odd_set.pairs[0]
        if odd_set.rule.is_about_format:
            return 2 * n_files <= self._n_files
        if pair.name.endswith(".npy") or (pair.hints and pair.are_counterparts):
            return True
        # Two grey photographs among colour ones are ordinary, but two flat files are not.
        fewest = 2 if pair.file.is_flat else 3
        return n_files >= max(fewest, _MIN_SHARE * self._n_files)

    def _verdict(
        self, name: str, is_member: Callable[[str], bool], is_suspect: bool
    ) -> tuple[Rule, Pair] | None:
        """Return the first rule that a file meets beside a file from outside its set."""
        for pair in self._pairs(name, is_member, is_suspect):
            for rule in RULES:
                if rule.applies_to(pair):
                    return rule, pair
        return None

    def _pairs(
        self, name: str, is_member: Callable[[str], bool], is_suspect: bool
    ) -> Iterator[Pair]:
        """Pair a file with those images outside its set that it is likeliest to be a map of.

        They are its counterparts with the nearest names. If a word or a rare format makes the set
        a suspect, and no counterpart is of use, a typical image stands in.
        """
        words = _words_of(name)

        def distance(other: str) -> tuple[int, int]:
            return len(hints_in(other)), len(words ^ _words_of(other))

        counterparts = []
        for other in self._evidence.catalogue.counterparts(name):
            template = template_of(other)
            if template in self._remaining and not is_member(template):
                counterparts.append(other)
        for other in sorted(counterparts, key=distance)[:N_REFERENCES]:
            yield Pair(self._evidence, name, other, are_counterparts=True)

        # Counterparts that have the same hints, as a second annotator's masks do, say nothing.
        hints = hints_in(name)
        if is_suspect and all(hints and hints <= hints_in(other) for other in counterparts):
            outside = [template for template in self._templates if not is_member(template)]
            if outside:
                other = self._remaining[self._most_typical(outside)][0]
                yield Pair(self._evidence, name, other, are_counterparts=False)

    def _most_typical(self, templates: list[str]) -> str:
        """Return the template likeliest to be of images: without hints, in the commonest format."""
        n_files_by_format = Counter[str]()
        for template in templates:
            n_files_by_format[image_extension(template)] += len(self._remaining[template])

        def unusualness(template: str) -> tuple[int, int]:
            return len(hints_in(template)), -n_files_by_format[image_extension(template)]

        return min(templates, key=unusualness)


def _some_templates(by_template: ByTemplate, n: int) -> list[str]:
    """Choose about ``n`` templates: the largest, others from all over, and one of each format."""
    templates = list(by_template)
    if len(templates) <= n:
        return templates
    shared = [template for template, names in by_template.items() if len(names) > 1]
    largest = sorted(shared, key=lambda template: -len(by_template[template]))[: n // 4]
    # Four characters tell the formats apart, and are much quicker to take than an extension.
    by_ending = {template[-4:]: template for template in templates}
    formats = [template for template in by_ending.values() if image_extension(template)]
    return list(dict.fromkeys(largest + evenly_spread(templates, n - len(largest)) + formats))


def _is_format(pattern: str) -> bool:
    """Tell whether a pattern matches by an image format's extension alone, as ``*.npy`` does."""
    return pattern.startswith("*.") and pattern[1:] == image_extension(pattern)


def _words_of(name: str) -> set[str]:
    """Split a name at its slashes and other punctuation."""
    return set(re.split(r"[\W_]+", name))
