"""Checks that the splits and domains of a data set agree on what its classes are called."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping


def require_one_spelling(what: str, groups: Iterable[Collection[str]]) -> None:
    """Refuses names that differ only in case, spacing or leading zeros from group to group.

    Side by side in one group they are different names, since "A" and "a" can be two classes.
    """
    groups = [set(group) for group in groups]
    spellings = defaultdict(set)
    for name in sorted(set().union(*groups)):
        plain = " ".join(re.sub(r"(?<=\w)[_-](?=\w)", " ", name).casefold().split())
        spellings[plain.lstrip("0") if plain.isdecimal() else plain].add(name)
    for names in spellings.values():
        if len(names) > 1 and not any(names <= group for group in groups):
            raise ValueError(
                f"The {what} are spelled in several ways, so {sorted(names)} would count as "
                "different. Give them one name everywhere."
            )


def require_same_classes(source: object, trained: set[str], tested: set[str]) -> None:
    """Refuses splits of which each has classes that the other lacks, as "cat" and "cats"."""
    if trained - tested and tested - trained:
        raise ValueError(
            f"In {source}, only training images have the classes {sorted(trained - tested)[:5]}, "
            f"and only test images have {sorted(tested - trained)[:5]}. Name the classes of both "
            "splits alike. If they do differ, list the classes to keep in `classes`."
        )


def require_one_task(domains: Mapping[str, Collection[str]]) -> None:
    """`domains` holds each domain's class names, which must overlap and be spelled alike."""
    require_one_spelling(f"classes of {list(domains)}", domains.values())
    for name, classes in domains.items():
        others = {label for other in domains if other != name for label in domains[other]}
        if others and others.isdisjoint(classes):
            raise ValueError(
                f"`names` must be domains of one task, but {name!r} shares no class name with the "
                f"rest. Received: {list(classes)} against {sorted(others)}"
            )


def require_one_numbering(domains: Mapping[str, Collection[str]]) -> None:
    """Refuses domains of which one counts its classes from 0 to 9 and another from 1 to 10."""
    spans = {
        (min(map(int, classes)), max(map(int, classes))): name
        for name, classes in domains.items()
        if classes and all(label.isdecimal() for label in classes)
    }
    top = max((high for _, high in spans), default=0)
    # Beside a domain that has the whole range, the others may simply lack some classes.
    if top > 1 and {(0, top - 1), (1, top)} <= spans.keys() and (0, top) not in spans:
        raise ValueError(
            f"{spans[0, top - 1]!r} numbers its classes from 0 to {top - 1}, and {spans[1, top]!r} "
            f"from 1 to {top}, so one number may mean different classes. Relabel one of them. If "
            "equal numbers do mean the same class, list the classes to keep in `classes`."
        )
