"""Works on sets of an epoch's samples, held as spans: pairs of a start and a stop, as in `range`."""

from collections.abc import Iterable

Span = tuple[int, int]
Spans = tuple[Span, ...]


def size(spans: Iterable[Span]) -> int:
    return sum(stop - start for start, stop in spans)


def merged(spans: Iterable[Span]) -> Spans:
    """Return the same samples as sorted spans, with none empty and no two that touch."""
    result: list[Span] = []
    for start, stop in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(result[-1][1], stop))
        elif start < stop:
            result.append((start, stop))
    return tuple(result)


def without(spans: Iterable[Span], removed: Iterable[Span]) -> Spans:
    gaps = list(reversed(merged(removed)))
    result: list[Span] = []
    for start, stop in merged(spans):
        while gaps and gaps[-1][0] < stop:
            gap_start, gap_stop = gaps[-1]
            result.append((start, gap_start))
            start = max(start, gap_stop)
            if gap_stop > stop:
                break
            gaps.pop()
        result.append((start, stop))
    return tuple(span for span in result if span[0] < span[1])


def split(spans: Spans, count: int) -> tuple[Spans, Spans]:
    """The first `count` samples, and the rest."""
    for index, (start, stop) in enumerate(spans):
        if count <= 0:
            return spans[:index], spans[index:]
        if count < stop - start:
            return (*spans[:index], (start, start + count)), ((start + count, stop), *spans[index + 1 :])
        count -= stop - start
    return spans, ()
