"""Our kernels for the route that rewrites a weight as balanced and rotated int8."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..balance import BALANCE, WOVEN_INPUTS, WOVEN_WEIGHTS
from ..kernels import readers
from ..kernels.gemm import Codes
from ..kernels.launcher import current_stream
from ..kernels.readers import Inputs
from ..kernels.recoders import ColumnSurvey, Converter, RowQuantizer
from ..packed import Tensors
from .plans import Request
from .rewrite import CHECKED_ROWS, Rounded


class Recoder:
    def __init__(self, request: Request) -> None:
        weight, card = request.weight, request.card
        self._shape, self._dtype, self._device_index = weight.shape, request.dtype, card.device.index
        group, self._values = request.arithmetic.rotation(weight), readers.stored_values(weight)
        self._first_rows = replace(readers.true_values(weight), rows=min(weight.shape[0], CHECKED_ROWS))
        inputs = readers.dense(request.dtype, 0, weight.shape[1])
        self.quantize_inputs, self._quantize_weight = (
            RowQuantizer(reader.balanced().rotated(group), torch.int8, card)
            for reader in (inputs, self._values)
        )
        self._survey = ColumnSurvey(self._values, card)
        self._decode = Converter(self._first_rows, torch.float32, card)

    def inputs(self, tensors: Tensors) -> Inputs:
        return Inputs(self._dtype, self._shape[1], _scaled_by(tensors, WOVEN_INPUTS))

    def bind(self, tensors: Tensors) -> Callable[[int], Codes]:
        """From a stream, to the weight's codes."""
        (n, k), matrix = self._shape, self._values.matrix(_scaled_by(tensors, WOVEN_WEIGHTS))
        quantize, new_bytes = self._quantize_weight, tensors["weight"].new_empty

        def recoded(stream: int) -> Codes:
            scratch = new_bytes(n * (k + 4))
            address = scratch.data_ptr()
            quantize(matrix, n, address, address + n * k, stream)
            return scratch, address + n * k

        return recoded

    def survey(self, tensors: Tensors) -> Tensor:
        return self._survey(self._values.matrix(tensors), current_stream(self._device_index))

    def round(self, tensors: Tensors, x: Tensor) -> Rounded:
        _alive, tokens, matrix = self.inputs(tensors).locate(x)
        rows, k, stream = self._first_rows.rows, self._shape[1], current_stream(self._device_index)
        x_codes, codes = x.new_empty((tokens + rows, k), dtype=torch.int8).split((tokens, rows))
        x_scales, scales = x.new_empty((tokens + rows, 1), dtype=torch.float32).split((tokens, rows))
        decoded = scales.new_empty((rows, k))
        self.quantize_inputs(matrix, tokens, x_codes.data_ptr(), x_scales.data_ptr(), stream)
        weight = self._values.matrix(_scaled_by(tensors, WOVEN_WEIGHTS))
        self._quantize_weight(weight, rows, codes.data_ptr(), scales.data_ptr(), stream)
        self._decode(self._first_rows.matrix(tensors), rows, decoded.data_ptr(), stream)
        return Rounded(x_codes, x_scales, codes, scales, decoded)


def _scaled_by(tensors: Tensors, vector: int) -> Tensors:
    return {**tensors, "pre_quant_scale": tensors[BALANCE][vector]}
