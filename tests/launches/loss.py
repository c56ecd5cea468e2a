import torch
from judging import outcome
from problems import adapted, biased, peaked, taught

from logitless import linear_cross_entropy, linear_divergence, linear_log_probs

HOMES = ("logitless.loss", "logitless.kernels.quantize")


def launch():
    """Each op plain and with all options."""
    from logitless.kernels.launch import rehearsing
    from logitless.loss.dense_kernels import rescale
    from logitless.loss.selftest import Variant, self_test

    plain = peaked(8, 32, 1024)
    loaded = biased(plain) | {"softcap": 30.0}
    outcome(linear_cross_entropy, plain | {"method": "screened"})
    outcome(linear_log_probs, loaded | {"method": "screened", "entropy": True})
    self_test("small", Variant(torch.device("cpu"), torch.bfloat16))
    with rehearsing():  # what the dense engine launches does not depend on values, so nothing need run
        outcome(linear_cross_entropy, plain)
        outcome(linear_cross_entropy, plain | {"workspace_mib": 0.01})
        outcome(linear_cross_entropy, adapted(loaded) | {"label_smoothing": 0.1, "z_loss": 0.1})
        outcome(linear_log_probs, adapted(loaded) | {"entropy": True})
        outcome(linear_divergence, taught(plain))
        teacher = {"teacher_bias": loaded["bias"], "teacher_softcap": 20.0, "beta": 0.5}
        outcome(linear_divergence, taught(loaded) | teacher)
        rescale(torch.ones(64), torch.ones(()), torch.empty(64, dtype=torch.bfloat16))
