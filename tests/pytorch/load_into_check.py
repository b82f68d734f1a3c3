"""Run.load_into gives a PyTorch model the run's result, or changes nothing."""

import copy
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from job_case import JobCase, make_job
from safetensors.torch import load_file
from torch import nn

import lockstep

ARRAYS = {"format": "npy", "inputs": "x.npy", "targets": "y.npy"}
LAYERS = [
    {"type": "linear", "name": "first", "out_features": 4},
    {"type": "batch_norm1d", "name": "norm"},
    {"type": "linear", "name": "second", "out_features": 4, "tie_to": "first"},
    {"type": "linear", "name": "head", "out_features": 3},
]


def make_model(outputs=3):
    layers = {"first": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4), "second": nn.Linear(4, 4)}
    model = nn.Sequential(OrderedDict(layers, head=nn.Linear(4, outputs)))
    model.second.weight = model.first.weight
    return model


class LoadInto(JobCase):
    def setUp(self):
        super().setUp()
        torch.manual_seed(0)
        self.inputs = torch.randn(16, 4)
        np.save("x.npy", self.inputs.numpy())
        np.save("y.npy", np.arange(16) % 3)

    def train(self, settings=None, **model):
        job = make_job(ARRAYS, {"layers": LAYERS, **model}, eval=ARRAYS)
        return lockstep.train(job, ranks=1, output="run", quiet=True, settings=settings)

    def assert_predicts_as_run(self, model, tolerance=1e-5):
        rows = self.predict("run", "x.npy")
        expected = torch.tensor([[row[f"probability_{c}"] for c in range(3)] for row in rows])
        inputs = self.inputs.to(next(model.parameters()).dtype)
        actual = model.eval()(inputs).softmax(1).float()
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)

    def test_tied_and_frozen_weights_and_buffers_reach_any_type_and_wrapper(self):
        run = self.train(freeze=["head.*"])
        for dtype, tolerance in (
            (torch.float32, 1e-5),
            (torch.float64, 1e-5),
            (torch.bfloat16, 0.03),
        ):
            model = make_model().to(dtype)
            run.load_into(model)
            self.assertIs(model.second.weight, model.first.weight)
            self.assertEqual(model.norm.num_batches_tracked, 3)
            self.assert_predicts_as_run(model, tolerance)
        model = make_model()
        run.load_into(torch.compile(nn.DataParallel(model), backend="eager"))
        self.assert_predicts_as_run(model)

    def test_the_result_is_the_best_weights_unless_others_are_named(self):
        worst = {"checkpoint.best": {"metric": "loss", "mode": "max"}, "train.eval_every_steps": 1}
        run, model = self.train(worst), make_model()
        best, last = (load_file(f"run/{name}.safetensors") for name in ("best", "model"))
        self.assertFalse(torch.equal(best["head.weight"], last["head.weight"]))
        run.load_into(model)
        self.assertTrue(torch.equal(model.head.weight, best["head.weight"]))
        run.load_into(model, Path("run/model.safetensors"))
        self.assertTrue(torch.equal(model.head.weight, last["head.weight"]))

    def test_a_lora_run_comes_merged(self):
        run = self.train({"optimizer.lr": 1}, lora={"r": 2, "target_modules": ["second", "head"]})
        model = make_model()
        with self.assertRaisesRegex(lockstep.Error, "ties second.weight to first.weight"):
            run.load_into(model)
        model.second.weight = nn.Parameter(torch.zeros(4, 4))
        run.load_into(model)
        self.assert_predicts_as_run(model)

    def test_a_model_that_does_not_fit_stays_as_it_was(self):
        run = self.train()
        for model, message in [
            (make_model(outputs=5), r"head.weight is \[3, 4\] in the run but \[5, 4\]"),
            (make_model()[:3], "the model has no head.bias, head.weight"),
            (make_model().append(nn.PReLU()), "the run has no 4.weight"),
        ]:
            before = copy.deepcopy(model.state_dict())
            with self.assertRaisesRegex(lockstep.Error, message):
                run.load_into(model)
            torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
        with self.assertRaisesRegex(lockstep.Error, "meta device"):
            run.load_into(make_model().to("meta"))
        with self.assertRaisesRegex(lockstep.Error, "needs a torch.nn.Module"):
            run.load_into(make_model().state_dict())

    def test_damaged_weights_are_refused(self):
        run = self.train()
        for path in Path("run").rglob("model.safetensors"):
            damaged = bytearray(path.read_bytes())
            damaged[-20] ^= 1
            path.write_bytes(damaged)
        with self.assertRaisesRegex(lockstep.Error, "model.safetensors is damaged"):
            run.load_into(make_model())
