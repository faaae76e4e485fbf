"""The block sizes that autotuning tries for each pass of a convolution."""

import math

import triton

from cifar_runs.fused.triton_kernels.convolution import MIN_BLOCK, BlockConfig, Convolution

_MAX_UNROLLED_STEPS = 9
_PROGRAM_COUNTS = (256, 512, 1024)  # of the filter gradient: about 2, 4 and 8 for each multiprocessor of an H100


def list_forward_configs(conv: Convolution) -> list[BlockConfig]:
    return _list_convolution_configs(conv, source_channels=conv.input_size[1], result_channels=conv.output_size[1])


def list_activation_gradient_configs(conv: Convolution) -> list[BlockConfig]:
    return _list_convolution_configs(conv, source_channels=conv.output_size[1], result_channels=conv.input_size[1])


def list_filter_gradient_configs(conv: Convolution) -> list[BlockConfig]:
    filter_length, out_channels = conv.filter_size**2 * conv.input_size[1], conv.output_size[1]
    pixel_count = math.prod(conv.output_size) // out_channels
    rows, columns = _round_block(filter_length, 64), _round_block(out_channels, 64)

    def build_config(rows: int, depth: int, num_warps: int, num_stages: int, program_count: int) -> BlockConfig:
        tile_count = triton.cdiv(filter_length, rows) * triton.cdiv(out_channels, columns)
        split_rows = max(depth, triton.next_power_of_2(triton.cdiv(pixel_count * tile_count, program_count)))
        split_rows = min(split_rows, max(depth, triton.next_power_of_2(pixel_count)))
        return BlockConfig(rows, columns, depth, num_warps, num_stages, split_rows=split_rows)

    few, some, many = _PROGRAM_COUNTS
    if conv.precision == "fp64":
        return [build_config(rows, 32, 4, 2, some)]
    configs = [
        build_config(rows, 64, 4, 2, some),
        build_config(rows, 32, 4, 3, many),
        build_config(rows, 32, 4, 1, many),
        build_config(_round_block(filter_length, 128), 32, 4, 3, few),
        build_config(rows, 32, 4, 3, some)._replace(swap_operands=True),
        build_config(rows, 32, 2, 2, many)._replace(swap_operands=True),
        build_config(_round_block(filter_length, 256), 16, 4, 3, few)._replace(swap_operands=True),
    ]
    return list(dict.fromkeys(configs))


def _list_convolution_configs(conv: Convolution, source_channels: int, result_channels: int) -> list[BlockConfig]:
    columns, depth = _round_block(result_channels, 64), _round_block(source_channels, 32)
    if conv.precision == "fp64":  # for verification, where compile time matters more than speed
        return [BlockConfig(64, columns, depth, num_stages=2)]
    step_count = conv.filter_size**2 * triton.cdiv(source_channels, depth)
    # Without pipelining, loads go through the L1 cache, where the taps share their input.
    unroll = step_count if step_count <= _MAX_UNROLLED_STEPS else 3
    configs = [
        BlockConfig(128, columns, depth),
        BlockConfig(64, columns, _round_block(source_channels, 64)),
        BlockConfig(128, columns, depth, num_stages=1, unroll=unroll),
        BlockConfig(64, columns, depth, num_stages=1, unroll=unroll),
        BlockConfig(64, min(columns, 32), depth, num_stages=4),
        BlockConfig(32, columns, depth, num_warps=2, num_stages=2),
    ]
    if result_channels > 64:
        configs.append(BlockConfig(128, 128, depth, num_warps=8))
    return list(dict.fromkeys(configs))


def _round_block(length: int, maximum: int) -> int:
    return max(MIN_BLOCK, min(triton.next_power_of_2(length), maximum))
