"""The recipe of a span whose tiles are unpadded and pooled, as LLaVA-OneVision's are."""

from dataclasses import astuple, dataclass

from epd.models.layout import SpanLayout


@dataclass(frozen=True)
class Recipe:
    """Takes a window of the patches of a span's tiles, resamples it and keeps some of its lines."""

    tile_columns: int
    top: int  # counted from the span's first tile, so negative in a picture's later spans
    left: int
    height: int
    width: int
    lines: int  # the window's height after resampling
    line_length: int
    first_line: int
    end_line: int
    breaks_lines: int  # 1 puts a newline after each line
    final_newline: int

    @property
    def length(self) -> int:
        kept = self.end_line - self.first_line
        return kept * (self.line_length + self.breaks_lines) + self.final_newline

    def span(self, units: range) -> SpanLayout:
        return SpanLayout(self.length, tuple(units), astuple(self))
