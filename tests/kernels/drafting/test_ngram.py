import pytest
import torch

from draftline.kernels import cpu, gpu
from draftline.kernels.records import History
from draftline.rounds.batch_state import PADDING_LENGTH

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def searched(text):
    for count in (4, 3, 2, 1):
        if len(ending := text[-count:]) == count and min(ending) >= 0:
            for end in range(len(text) - 2, count - 2, -1):
                if text[end + 1 - count : end + 1] == ending:
                    return end
    return -1


@pytest.mark.parametrize(("kernels", "device"), [(cpu, "cpu"), (gpu, DEVICE)], ids=["cpu", "gpu"])
@pytest.mark.parametrize("vocabulary", [2, 12, 5000])
def test_the_longest_then_latest_occurrence_is_found(kernels, device, vocabulary):
    lengths = [PADDING_LENGTH, 1, 2, 3, 5, 40, 4096, 4097, 4098, 9000]
    tokens = torch.randint(-1, vocabulary, (10, 9008), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    history = History(tokens.to(device), torch.tensor(lengths, dtype=torch.int32, device=device), None, None, None)
    slots = [9, 0, 4, 3, 2, 1, 5, 6, 7, 8, 0]

    ends = kernels.ngram.match_ending(history, torch.tensor(slots, dtype=torch.int32, device=device))

    assert ends.tolist() == [searched(tokens[slot, : max(lengths[slot], 0)].tolist()) for slot in slots]
