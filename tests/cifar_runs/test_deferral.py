"""A user's model under deferred operators against the same model under PyTorch's own, in float64."""

import contextlib
import copy

import pytest
import torch
from generated_user_models import ProgramModel, ReverseGradient, programs
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from torch import nn

import torch_port
from cifar_runs.fused.deferral import intercept_operators
from cifar_runs.fused.deferred_tensor import UnsupportedOperationError
from cifar_runs.fused.numba_backend import NumbaBackend

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")

POST_ACTIVATION_BLOCKS = [("relu_inplace", 0, 0), ("conv", 0, 0), ("norm", 0, 0), ("add_inplace", 0, 2)] * 2
memory_formats = st.sampled_from([torch.channels_last, torch.contiguous_format])
DISCARDED_SUM = [("conv", 1, 0), ("conv", 0, 0), ("add", 0, 2), ("conv", 1, 0), ("conv", 0, 0)]
MODIFIED_SAVED_TENSOR = [("conv_row_stride", 0, 0), ("conv", 0, 0), ("add_inplace", 2, 0)]


def open_pass(backend, images):
    return contextlib.nullcontext() if backend is None else intercept_operators(backend, images, fuses_all_sizes=True)


def run_program(program, memory_format, backend, uses_grad):
    """Return the outputs of two training passes and one at inference, the gradients and the state."""
    torch.manual_seed(0)
    model = ProgramModel(program).to(torch.float64, memory_format=memory_format)
    results = {}
    for index, is_training in enumerate((True, True, False)):
        images = torch.randn(3, 3, 6, 4, dtype=torch.float64).contiguous(memory_format=memory_format)
        with torch.set_grad_enabled(uses_grad and is_training), open_pass(backend, images):
            results[f"output {index}"] = output = model.train(is_training)(images)
        if output.requires_grad:
            output.sin().sum().backward()
    gradients = {f"d {name}": parameter.grad for name, parameter in model.named_parameters()}
    return results | gradients | model.state_dict() | {"next random number": torch.rand(())}


def assert_program_matches_unfused(program, memory_format, backend):
    for uses_grad in (False, True):
        try:
            expected = run_program(program, memory_format, None, uses_grad)
        except RuntimeError:  # PyTorch rejects the program, mostly for an in-place change to a saved tensor
            return
        torch.testing.assert_close(
            run_program(program, memory_format, backend, uses_grad), expected, rtol=1e-9, atol=1e-9
        )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(programs, memory_formats)
@example([("relu", 0, 0), ("scale_view", 1, 0), ("conv", 1, 0)], torch.channels_last)
@example([("norm", 0, 0), ("conv_bias", 0, 0), ("scale_parameters", 0, 0)], torch.channels_last)
@example([("norm", 0, 0), ("conv", 1, 0), ("relu", 0, 0)], torch.channels_last)
@example([("conv_one_pixel", 0, 0), ("add", 0, 1)], torch.contiguous_format)
@example(POST_ACTIVATION_BLOCKS, torch.channels_last)
@example([("relu", 0, 0), ("conv", 0, 0), ("norm", 2, 0), ("add", 0, 2), ("relu", 0, 0)], torch.channels_last)
@example([("run_conv_without_grad", 0, 0), ("norm_backward_hook", 0, 0), *DISCARDED_SUM], torch.channels_last)
@example([("run_conv_without_grad", 0, 0), ("norm_backward_hook", 1, 0), *DISCARDED_SUM], torch.channels_last)
@example([*MODIFIED_SAVED_TENSOR, ("run_conv_without_grad", 0, 0), ("conv", 1, 0), *DISCARDED_SUM], torch.channels_last)
def test_generated_model_matches_unfused(program, memory_format):
    assert_program_matches_unfused(program, memory_format, NumbaBackend())


@pytest.mark.full
@settings(max_examples=500, deadline=None)
@given(programs, memory_formats)
def test_many_generated_models_match_unfused(program, memory_format):
    assert_program_matches_unfused(program, memory_format, NumbaBackend())


@pytest.mark.full
@settings(max_examples=4, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(program=programs)
@example(program=POST_ACTIVATION_BLOCKS)
def test_generated_model_on_triton_matches_unfused(triton_interpreter, program):
    from cifar_runs.fused.triton_kernels.backend import TritonBackend

    assert_program_matches_unfused(program, torch.channels_last, TritonBackend("fp64", torch.device("cpu")))


@pytest.mark.full
@pytest.mark.parametrize(
    ("library", "name"),
    [
        *(("torchvision", name) for name in ("resnet18", "vgg11_bn", "squeezenet1_1", "shufflenet_v2_x0_5")),
        *(("torchvision", name) for name in ("densenet121", "mobilenet_v3_small")),
        *(("timm", name) for name in ("resnet14t", "resnetv2_18", "regnety_002", "test_efficientnet")),
    ],
)
def test_published_model_gives_the_unfused_losses(library, name):
    module = pytest.importorskip(library)
    torch.manual_seed(0)
    create_model = module.create_model if library == "timm" else module.models.get_model
    model = torch_port.attach(create_model(name, num_classes=4)).to(torch.float64, memory_format=torch.channels_last)
    images = torch.randn(4, 3, 40, 40, dtype=torch.float64).contiguous(memory_format=torch.channels_last)
    losses = []
    for backend, network in ((NumbaBackend(), copy.deepcopy(model)), (None, model)):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(network.parameters(), 1e-3)
        for is_training in (True, True, False):
            with torch.set_grad_enabled(is_training), open_pass(backend, images):
                losses.append(nn.functional.cross_entropy(network.train(is_training)(images), torch.arange(4)))
            if is_training:
                optimizer.zero_grad()
                losses[-1].backward()
                optimizer.step()
    torch.testing.assert_close(losses[:3], losses[3:], rtol=0, atol=1e-9)


def register_hook_after_use(h, conv):
    y = conv(h)
    h.register_hook(print)
    return y


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (register_hook_after_use, "register_hook on a tensor after"),
        (lambda h, conv: torch.autograd.grad(conv(h).sum(), h), "backward pass inside"),
        (lambda h, conv, apply=ReverseGradient.apply: apply(h), "stored in a variable"),
    ],
)
def test_unsupported_operation_raises_and_restores_the_methods(function, message):
    conv, images = nn.Conv2d(3, 3, 1).double(), torch.ones(2, 3, 4, 4, dtype=torch.float64)
    methods = vars(torch.autograd.Function)["apply"], torch_port.MixLayer.forward
    with pytest.raises(UnsupportedOperationError, match=message), open_pass(NumbaBackend(), images):
        function(conv(images), conv)
    assert methods == (vars(torch.autograd.Function)["apply"], torch_port.MixLayer.forward)


@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format])
def test_materialized_tensor_has_the_unfused_strides(memory_format):
    conv, norm = (
        nn.Conv2d(3, 4, 3, padding=1).to(torch.float64, memory_format=memory_format),
        nn.BatchNorm2d(4).double(),
    )
    images, strides = torch.randn(2, 3, 4, 4, dtype=torch.float64).contiguous(memory_format=memory_format), []
    for backend in (None, NumbaBackend()):
        with open_pass(backend, images):
            contiguous = conv(images).contiguous()
            results = conv(images), norm(contiguous).relu(), contiguous + conv(images), conv(images) + contiguous
            strides.append([result.stride() for result in results])
    assert strides[0] == strides[1]
