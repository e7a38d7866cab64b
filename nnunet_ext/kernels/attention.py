"""SAM's windowed attention with decomposed relative positions.

Axes: B batch (or windows), A heads, H W token grid, C channels of a head, K key row or column.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def windowed_attention(qkv: Tensor, padding: Tensor, heads: int, rows: Tensor, columns: Tensor) -> Tensor:
    """Attend within square windows: `qkv` (B, H, W, 3 A C) -> (B, H, W, A C).

    `rows` and `columns` (window, window, C) embed each query's offset to each key. SAM fills incomplete windows with
    zero tokens and attends to them. Their projection is the bias, given as `padding` (3 A C), so none is projected.
    """
    (batch, height, width, _), window = qkv.shape, len(rows)
    if width % window:
        qkv = torch.cat([qkv, padding.expand(batch, height, -width % window, -1)], 2)
    if height % window:
        qkv = torch.cat([qkv, padding.expand(batch, -height % window, qkv.shape[2], -1)], 1)
    down, across = qkv.shape[1] // window, qkv.shape[2] // window
    windows = qkv.view(batch, down, window, across, window, 3, heads, -1).permute(5, 0, 1, 3, 6, 2, 4, 7)
    queries, keys, values = windows.flatten(1, 3).unbind()
    attended = _attend(queries, keys, values, rows, columns).reshape(batch, down, across, heads, window, window, -1)
    return attended.permute(0, 1, 4, 2, 5, 3, 6).reshape(batch, down * window, across * window, -1)[:, :height, :width]


def _attend(queries: Tensor, keys: Tensor, values: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Each (B, A, H, W, C) -> (B, A, H W, C).

    The position bias rides in the query-key product: queries gain their score for every row and column, and keys gain
    their row and column as one-hot codes. No (H W, H W) bias is built, and a fused kernel needs no mask.
    """
    window, channels = queries.shape[-2:]
    by_row = torch.einsum("bahwc,hkc->bahwk", queries, rows)
    by_column = torch.einsum("bahwc,wkc->bahwk", queries, columns)
    one_hot = torch.eye(window, dtype=keys.dtype, device=keys.device)
    filler = [keys.new_zeros(*keys.shape[:-1], -(channels + 2 * window) % 8)]  # fused kernels want multiples of 8
    queries = torch.cat([queries * channels**-0.5, by_row, by_column, *filler], -1).flatten(2, 3)
    keys = torch.cat([keys, one_hot[:, None].expand_as(by_row), one_hot.expand_as(by_row), *filler], -1).flatten(2, 3)
    values = values.flatten(2, 3)
    if queries.is_cuda:
        return F.scaled_dot_product_attention(queries, keys, values, scale=1.0)
    return (queries @ keys.mT).softmax(-1) @ values  # on a CPU, over twice as fast as torch's fused kernel
