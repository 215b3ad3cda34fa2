"""Where keys are cut. Changing anything here changes the last bits of every answer."""

import triton
import triton.language as tl

SPAN = tl.constexpr(128)
"""Keys in a span. A segment is whole spans."""
SHORT_SEGMENTS = tl.constexpr(8)
"""So many segments are one span each, so that a short context still spreads over the GPU."""
GROWTH_SHIFT = tl.constexpr(3)
"""Later ones grow steadily, so that their number is about the root of the length: 47 at 30,000 and 91 at 120,000."""
NO_GROWTH = 2**30
"""Stands for `SHORT_SEGMENTS` under a window. A grown segment could hold all of it, and leave the GPU idle."""


@triton.jit
def first_span(segment: tl.tensor, GROWS: tl.constexpr) -> tl.tensor:
    grown = tl.maximum(segment - SHORT_SEGMENTS, 0) if GROWS else 0
    return segment + (grown * grown >> GROWTH_SHIFT)


@triton.jit
def segment_of(span: tl.tensor, GROWS: tl.constexpr) -> tl.tensor:
    """The inverse of `first_span`."""
    growth: tl.constexpr = 1 << GROWTH_SHIFT.value
    beyond = tl.maximum(span + 1 - SHORT_SEGMENTS, 0)
    grown = tl.ceil((tl.sqrt_rn((growth * (growth + 4 * beyond)).to(tl.float32)) - growth) * 0.5)
    return tl.minimum(span + 1, SHORT_SEGMENTS) + grown.to(tl.int32) - 1 if GROWS else span
