"""The torch form of the operators, on which calibration rests."""

import torch

from foretree.models import build_model
from foretree.models.base import Rows
from support import random_tokens


def test_a_tree_in_torch_matches_transformers(reference):
    model = build_model(reference.config.to_dict())
    model.load_state_dict(reference.state_dict(), strict=False, assign=True)
    tokens = torch.tensor(random_tokens(4))
    mask = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], dtype=torch.bool)
    zeros, one = torch.zeros(4, dtype=torch.int64), torch.tensor([1])
    rows = Rows(tokens, mask.sum(1) - 1, torch.arange(4), zeros, zeros[:1], mask, 4 * one, 3 * one, one)
    logits = model(rows, [torch.zeros(2, 1, 2, 4, 16) for _ in range(2)]).logits
    torch.testing.assert_close(logits[0], reference(tokens[None, [0, 2, 3]]).logits[0, -1], atol=1e-4, rtol=0)
