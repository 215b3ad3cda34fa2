"""An op call as data: its arguments by name, with a stack of windows where the op takes their addresses."""

from dataclasses import dataclass

import torch

import draftline_ops
from draftline_ops import reference

OPS = (
    "accept_greedy",
    "accept_relaxed",
    "update_windows",
    "prepare_drafter_inputs",
    "extract_tree_tokens",
)
WINDOWS = ("mtpPastHiddenStatesPtrs", "mtpPastTokensPtrs")
FLOAT_ARGUMENTS = {
    "logits",
    "topKValue",
    "mtpRelaxedDelta",
    "targetModelHiddenStates",
    "hiddenStates",
    "returnHiddenStates",
    "mtpPastHiddenStatesPtrs",
}
INT64_ARGUMENTS = {"topKIndices", "newDraftTokens", "draftTokensBuffer"}


@dataclass
class Call:
    name: str
    args: dict

    @classmethod
    def from_lists(cls, name, device, **args):
        def convert(key, value):
            if not isinstance(value, list):
                return value
            integer = torch.int64 if key in INT64_ARGUMENTS else torch.int32
            return torch.tensor(value, dtype=torch.float32 if key in FLOAT_ARGUMENTS else integer).to(device)

        return cls(name, {key: convert(key, value) for key, value in args.items()})

    @property
    def op(self):
        return getattr(draftline_ops, self.name)

    @property
    def tensors(self):
        return {key: value for key, value in self.args.items() if torch.is_tensor(value)}

    def clone(self):
        return Call(self.name, self.args | {key: tensor.clone() for key, tensor in self.tensors.items()})

    def op_arguments(self):
        """The arguments as the op takes them, in its schema's order."""
        names = [argument.name for argument in self.op._schema.arguments]
        return {key: addresses_of(self.args[key]) if key in WINDOWS else self.args[key] for key in names}

    def run(self, **replaced):
        return self.op(*(self.op_arguments() | replaced).values())

    def run_reference(self):
        return getattr(reference, self.name)(*self.op_arguments().values())

    def __getitem__(self, key):
        return self.args[key].tolist()


def addresses_of(windows):
    step = windows.stride(0) * windows.element_size()
    return (windows.data_ptr() + step * torch.arange(len(windows))).to(windows.device)


def assert_matches_reference(call, returned, before):
    """`call` has run and given `returned`; `before` is a clone from before it ran."""
    expected = before.run_reference()
    for key, tensor in call.tensors.items():
        assert torch.equal(tensor, before.args[key]), key
    if call.name == "accept_greedy":
        assert [tensor.tolist() for tensor in returned] == [tensor.tolist() for tensor in expected]
