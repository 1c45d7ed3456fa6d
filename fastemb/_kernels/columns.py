"""Copy bytes between records, where a row's fields lie together, and one block for each field."""

from fastemb._kernels.launch import kernel
from fastemb._kernels.pointers import Pointer, advance, move_bytes, prefetch_record
from fastemb._kernels.records import rows_ahead

SPAN_FIELDS = 3
"""A span is a field's offset in a record, its size, and the offset of its block."""


@kernel
def transpose(
    task: int,
    records: Pointer,
    stride: int,
    rows: Pointer,
    count: int,
    spans: Pointer,
    span_count: int,
    blocks: Pointer,
    to_records: bool,
) -> None:
    """Copy each span of ``rows[i]`` to item `i` of its block, or back with `to_records`."""
    ahead = rows_ahead(stride)
    for i in range(count):
        if i + ahead < count:
            prefetch_record(records, rows[i + ahead], stride, stride)
        for number in range(span_count):
            span = advance(spans, number * SPAN_FIELDS)
            field = advance(records, rows[i] * stride + span[0])
            item = advance(blocks, span[2] + i * span[1])
            if to_records:
                move_bytes(field, item, span[1])
            else:
                move_bytes(item, field, span[1])
