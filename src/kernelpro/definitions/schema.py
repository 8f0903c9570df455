"""A definition and a workload, as either format writes them. Keys that kernelpro has no use for are ignored."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, Field, field_validator, model_validator

from kernelpro.definitions import arithmetic
from kernelpro.problem.source import parse

Format = Literal["SOL-ExecBench", "flashinfer-bench"]
DType = Literal[
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float4_e2m1",
    "float4_e2m1fn_x2",
    "int64",
    "int32",
    "int16",
    "int8",
    "bool",
]
Text = Annotated[str, Field(min_length=1)]
Size = Annotated[int, Field(ge=0, lt=arithmetic.LARGEST)]
Number = bool | int | float


class ConstAxis(BaseModel):
    type: Literal["const"]
    value: Size


class VarAxis(BaseModel):
    type: Literal["var"]


class ExprAxis(BaseModel):
    type: Literal["expr"]
    expression: Text


class TensorSpec(BaseModel):
    shape: list[Text] | None  # names of axes, or numbers; None for a Python scalar
    dtype: DType
    description: str | None = None

    @property
    def is_integer(self) -> bool:
        return self.dtype.startswith("int")

    @property
    def is_packed(self) -> bool:
        """PyTorch can neither convert nor compare fp4, so the op takes such an input as bytes."""
        return self.dtype.startswith("float4") and bool(self.shape)


class Definition(BaseModel):
    name: Text
    axes: dict[Text, Annotated[ConstAxis | VarAxis | ExprAxis, Field(discriminator="type")]]
    inputs: dict[Text, TensorSpec]  # in the order of the arguments
    outputs: dict[Text, TensorSpec]
    reference: Text
    op_type: str | None = None
    tags: list[str] | None = None
    constraints: list[str] | None = None
    custom_inputs_entrypoint: str | None = None

    @field_validator("reference")
    @classmethod
    def _with_plain_newlines(cls, source: str) -> str:
        return source.removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n").replace("\r", "\n")

    @model_validator(mode="after")
    def _check_shapes(self) -> Definition:
        for name, spec in [*self.inputs.items(), *self.outputs.items()]:
            for axis in spec.shape or ():
                if axis not in self.axes and not axis.isdecimal():
                    raise ValueError(f"the shape of {name!r} names {axis!r}, which is not among the axes")
        return self

    @model_validator(mode="after")
    def _check_reference(self) -> Definition:
        try:
            compile(self.reference, "<reference>", "exec", dont_inherit=True)
        except SyntaxError as error:
            raise ValueError(f"reference, line {error.lineno}: syntax error: {error.msg}") from None
        for name in filter(None, ("run", self.custom_inputs_entrypoint)):
            if name not in self._functions():
                raise ValueError(f"the reference defines no function {name!r}")
        signature, parameters, count = self._functions()["run"].args, self._parameters(), len(self.arguments)
        if (count > len(parameters) and not signature.vararg) or count < len(parameters) - len(signature.defaults):
            raise ValueError(f"run() takes {parameters}, but the inputs are {list(self.inputs)}")
        return self

    def _functions(self) -> dict[str, ast.FunctionDef]:
        return {x.name: x for x in parse(self.reference).body if isinstance(x, ast.FunctionDef)}

    def _parameters(self) -> list[str]:
        signature = self._functions()["run"].args
        return [argument.arg for argument in (*signature.posonlyargs, *signature.args)]

    @property
    def arguments(self) -> list[str]:
        """The inputs as run() gets them. Some published definitions list them in another order, or have one more."""
        parameters = self._parameters()
        by_name = set(parameters) <= set(self.inputs) and not self._functions()["run"].args.vararg
        return parameters if by_name else list(self.inputs)

    @property
    def var_axes(self) -> list[str]:
        return [name for name, axis in self.axes.items() if isinstance(axis, VarAxis)]

    @property
    def expressions(self) -> dict[str, ast.expr]:
        return {name: arithmetic.parsed(x.expression) for name, x in self.axes.items() if isinstance(x, ExprAxis)}

    def sizes(self, given: Mapping[str, int]) -> dict[str, int]:
        """Every axis's value, from those of the variable ones."""
        if missing := [name for name in self.var_axes if name not in given]:
            raise ValueError(f"it gives no value for the axis {missing[0]!r}")
        values = {name: axis.value for name, axis in self.axes.items() if isinstance(axis, ConstAxis)}
        if other := [name for name, value in values.items() if given.get(name, value) != value]:
            raise ValueError(f"the axis {other[0]!r} is the constant {values[other[0]]}, not {given[other[0]]}")
        values |= {name: given[name] for name in self.var_axes}
        for name, expression in self.expressions.items():
            values[name] = arithmetic.size(expression, values)
        return values


def shape_of(spec: TensorSpec, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[axis] if axis in sizes else int(axis) for axis in spec.shape or ())


class DrawnInput(BaseModel):
    type: Literal["random", "custom"]


class ScalarInput(BaseModel):
    type: Literal["scalar"]
    value: Number


class StoredInput(BaseModel):
    type: Literal["safetensors"]
    path: Text
    tensor_key: Text


class Workload(BaseModel):
    uuid: Text
    axes: dict[str, Size]
    inputs: dict[str, Annotated[DrawnInput | ScalarInput | StoredInput, Field(discriminator="type")]]

    @property
    def scalars(self) -> dict[str, Number]:
        return {name: given.value for name, given in self.inputs.items() if isinstance(given, ScalarInput)}

    @property
    def stored(self) -> dict[str, StoredInput]:
        return {name: given for name, given in self.inputs.items() if isinstance(given, StoredInput)}

    def check_against(self, definition: Definition) -> None:
        definition.sizes(self.axes)
        for name, given in self.inputs.items():
            if name not in definition.inputs:
                raise ValueError(f"the definition has no input {name!r}")
            if given.type == "custom" and not definition.custom_inputs_entrypoint:
                raise ValueError(f"{name!r} is custom, but the definition has no custom_inputs_entrypoint")

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.axes.items()) or "no variable axis"
