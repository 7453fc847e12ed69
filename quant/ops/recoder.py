"""Our kernels for the route that rewrites a weight as balanced and rotated int8."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..balance import BALANCE, NOISE, WOVEN_INPUTS, WOVEN_WEIGHTS
from ..kernels import readers
from ..kernels.gemm import Codes
from ..kernels.launcher import current_stream
from ..kernels.readers import Inputs
from ..kernels.recoders import ColumnSurvey, RowComparer, RowQuantizer
from ..packed import Tensors
from .plans import Request
from .rewrite import CHECKED_ROWS, SCALES_OF_CODES


class Recoder:
    def __init__(self, request: Request) -> None:
        weight, card = request.weight, request.card
        self._shape, self._dtype, self._device_index = weight.shape, request.dtype, card.device.index
        group, self._values = request.arithmetic.rotation(weight), readers.stored_values(weight)
        self._first_rows = replace(readers.true_values(weight), rows=min(weight.shape[0], CHECKED_ROWS))
        inputs = readers.dense(request.dtype, 0, weight.shape[1])
        self.quantize_inputs = RowQuantizer(inputs.balanced().rotated(group), torch.int8, card)
        self._quantize_weight = RowQuantizer(
            self._values.balanced().rotated(group), torch.int8, card, by_reciprocal=True
        )
        self._survey = ColumnSurvey(self._values, card)
        self._compare = RowComparer(self._first_rows, request.dtype, card)

    def inputs(self, tensors: Tensors) -> Inputs:
        return Inputs(self._dtype, self._shape[1], _scaled_by(tensors, WOVEN_INPUTS))

    def bind(self, tensors: Tensors) -> Callable[[int], Codes]:
        """From a stream, to the weight's codes."""
        if SCALES_OF_CODES in tensors:
            kept = tensors["weight"], tensors[SCALES_OF_CODES].data_ptr()
            return lambda _: kept
        (n, k), matrix = self._shape, self._values.matrix(_scaled_by(tensors, WOVEN_WEIGHTS))
        quantize, new_bytes = self._quantize_weight, tensors["weight"].new_empty

        def recoded(stream: int) -> Codes:
            scratch = new_bytes(n * (k + 4))
            address = scratch.data_ptr()
            quantize(matrix, n, address, address + n * k, stream)
            return scratch, address + n * k

        return recoded

    def in_place(self, tensors: Tensors) -> None:
        """A block of threads has its whole row in registers before it writes, and reads no other row."""
        matrix = self._values.matrix(_scaled_by(tensors, WOVEN_WEIGHTS))
        stream = current_stream(self._device_index)
        codes, scales = tensors["weight"].data_ptr(), tensors[SCALES_OF_CODES].data_ptr()
        self._quantize_weight(matrix, self._shape[0], codes, scales, stream)

    def survey(self, tensors: Tensors) -> Tensor:
        return self._survey(self._values.matrix(tensors), current_stream(self._device_index))

    def compare(self, tensors: Tensors, x: Tensor) -> Tensor:
        _alive, tokens, inputs = self.inputs(tensors).locate(x)
        rows, k, stream = self._first_rows.rows, self._shape[1], current_stream(self._device_index)
        scratch = tensors["weight"].new_empty((rows + tokens) * (k + 4))
        codes = scratch.data_ptr()
        scales, weight = codes + (rows + tokens) * k, self._values.matrix(_scaled_by(tensors, WOVEN_WEIGHTS))
        self._quantize_weight(weight, rows, codes, scales, stream)
        self.quantize_inputs(inputs, tokens, codes + rows * k, scales + 4 * rows, stream)
        noise = tensors[BALANCE][NOISE].data_ptr()
        return self._compare(self._first_rows.matrix(tensors), inputs, tokens, codes, scales, noise, stream)


def _scaled_by(tensors: Tensors, vector: int) -> Tensors:
    return {**tensors, "pre_quant_scale": tensors[BALANCE][vector]}
