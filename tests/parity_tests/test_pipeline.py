"""The verifier's structure: wording affects no result, results are immutable, and every patch is undone."""

import dataclasses
import functools
import os
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import parity_tests
from parity_tests import CouldNotCheck, ParityError, verify_layer, verify_model, verify_ncmn, verify_optimizer
from parity_tests.backends.registry import get_backend
from parity_tests.comparison.codes import Cause
from parity_tests.comparison.messages import Code
from parity_tests.report.templates import TEMPLATES
from parity_tests.scenarios.model.catalog import generate_followup_scenarios, generate_model_scenarios
from parity_tests.scenarios.model.coupling import create_coupling_state
from parity_tests.scenarios.model.factories import create_factories
from parity_tests.scenarios.model.inputs import Inputs
from parity_tests.scenarios.model.run import run_scenario
from parity_tests.scenarios.model.setup import open_model_pair

chainer = pytest.importorskip("chainer")

from generated_pairs import GeneratedPair, find_detectable_mutation  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
ROOT = Path(parity_tests.__file__).parent
SOURCES = {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in ROOT.rglob("*.py")}
CODES = {code for enumeration in Code.__subclasses__() for code in enumeration}


def verify_generated_pair(seed, is_mutant):
    pair = GeneratedPair(seed, find_detectable_mutation(seed)) if is_mutant else GeneratedPair(seed)
    return verify_model(pair.reference, pair.port, pair.input_shape, inputs=pair.inputs, seed=seed)


def list_outcomes(verify):
    try:
        report = verify()
    except ParityError as error:
        report = error.report
    return [(check.status, check.compared, check.largest, check.allowance) for check in report.checks]


@pytest.mark.parametrize(
    "verify",
    [
        *(functools.partial(verify_generated_pair, 200, is_mutant) for is_mutant in (0, 1)),
        functools.partial(verify_layer, lambda x: 1.1 * torch.as_tensor(x)),
        functools.partial(verify_ncmn, "torch_port:NCMN1", "ncmn1"),
        functools.partial(verify_optimizer, "torch.optim:RMSprop", chainer="chainer.optimizers:RMSprop"),
    ],
)
def test_rewording_every_message_changes_no_status_or_number(verify, monkeypatch):
    expected = list_outcomes(verify)
    for code in TEMPLATES:
        monkeypatch.setitem(TEMPLATES, code, "reworded")
    assert list_outcomes(verify) == expected


def test_every_code_has_a_template_and_is_used():
    assert CODES - TEMPLATES.keys() == {Cause.REGISTERED}
    source = "".join(text for name, text in SOURCES.items() if name != "report/templates.py")
    assert {str(code) for code in CODES} <= set(re.findall(r"\b[A-Z][a-z]+\.[A-Z0-9_]+", source))


def test_only_the_patching_package_patches():
    pattern = re.compile(r"\bmock\b|TorchFunctionMode|register_forward|\.__class__ =|_set_fp32_precision")
    patching_modules = [name for name, text in SOURCES.items() if pattern.search(text)]
    assert patching_modules and all(name.startswith("backends/patching/") for name in patching_modules)


@pytest.mark.parametrize("failing_role", ["reference", "port"])
def test_patches_are_undone_when_a_model_raises(failing_role):
    def get_global_state():
        functions = os._exit, random.random, np.random.rand, chainer.FunctionNode.apply, torch.nn.functional.dropout
        rng_states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return functions, rng_states, torch._C._len_torch_function_stack(), type(reference), dict(vars(port))

    class Reference(chainer.links.Linear):
        def __call__(self, x):
            assert not (chainer.config.train and failing_role == "reference")
            return super().__call__(x)

    class Port(torch.nn.Linear):
        def forward(self, x):
            assert not (self.training and failing_role == "port")
            return super().forward(x)

    reference, port = Reference(4, 3), Port(4, 3)
    expected = get_global_state()
    with pytest.raises(CouldNotCheck, match="raised AssertionError in training"):
        verify_model(reference, port, (4,))
    assert get_global_state() == expected


def test_running_a_scenario_does_not_change_the_choice_of_scenarios():
    class Port(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + 0 * random.random()

    models = (chainer.links.Linear(4, 3), get_backend("chainer")), (Port(4, 3), get_backend("torch"))
    with open_model_pair(create_factories(*models, {}), Inputs((2, 4))) as pair:
        scenario_groups = list(generate_model_scenarios(pair, None))
        result = run_scenario(pair, scenario_groups[0][0], create_coupling_state(pair).strategies[0])
        assert result.max_scalar_draw_count == 1
        assert len(list(generate_model_scenarios(pair, None))) == len(scenario_groups)
        assert [len(list(generate_followup_scenarios(pair, flag))) for flag in (False, True)] == [0, 1]
        for value, field in ((pair, "inputs"), (result, "actual"), (result.actual[0], "outputs")):
            with pytest.raises(dataclasses.FrozenInstanceError):
                setattr(value, field, None)


def test_backend_rejects_a_role_that_its_tracer_lacks():
    model = "resnet8", get_backend("chainer")
    _, port_factory = create_factories(model, model, {})
    with pytest.raises(CouldNotCheck, match="A Chainer model cannot be the port"):
        port_factory.build_model(seed=0)
