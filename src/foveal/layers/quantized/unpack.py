"""From each format's packed integers to one code in a byte."""

import torch
import torch.nn.functional as F
from torch import Tensor


def bit_fields(words: Tensor, bits: int, count: int) -> Tensor:
    """uint8 [rows, count]. Each row of `words` is one little-endian stream, in which a field may straddle bytes."""
    data = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        fields = [data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    else:  # Every `bits` bytes hold 8 fields.
        runs = F.pad(data, (0, -data.shape[1] % bits)).unflatten(1, (-1, bits))
        fields = []
        for start in range(0, 8 * bits, bits):
            byte, shift = divmod(start, 8)
            field = runs[..., byte] >> shift
            if shift + bits > 8:
                field |= runs[..., byte + 1] << 8 - shift
            fields.append(field & (1 << bits) - 1)
    return torch.stack(fields, 2).flatten(1)[:, :count].contiguous()


def awq_fields(words: Tensor) -> Tensor:
    """From int32 [rows, outputs / 8] to uint8 [outputs, rows]. A word holds the outputs 0, 2, 4, 6, 1, 3, 5, 7."""
    columns = words.T.contiguous()  # Transposing the words moves an eighth as many elements as the codes would.
    out = torch.empty(len(columns), 8, len(words), dtype=torch.uint8)
    for output in range(8):
        out[:, output] = columns >> 4 * (output // 2) + 16 * (output % 2)  # The copy keeps the low byte.
    return out.bitwise_and_(15).flatten(0, 1)


def gptq_zeros(words: Tensor, bits: int, outputs: int, is_offset: bool) -> Tensor:
    """From int32 [groups, words] to uint8 [outputs, groups]. If `is_offset`, each zero point is stored less one."""
    if is_offset and 32 % bits == 0:
        # GPTQModel subtracts from a whole word at once, so a zero point of 0 borrows from its neighbour.
        ones = sum(1 << shift for shift in range(0, 32, bits))
        return bit_fields((words.long() + ones).int(), bits, outputs).T.contiguous()
    return (bit_fields(words, bits, outputs) + is_offset & (1 << bits) - 1).T.contiguous()
