"""Which tests are slow. `scripts/test` leaves them out unless it is given `--all`."""

import re
from collections import defaultdict

import pytest

# The headline ops on every target, and on the CPU also an op of each other family.
_HEADLINE = "XlaConv|XlaSplitND|Conv2DBackpropFilter|FusedResizeAndPadConv2D|.*SignedSum.*"
_OTHERS = (
    "AvgPoolGrad|BatchMatMulV2|BlockLSTM|Cast|ConcatV2|Cumsum|DepthwiseConv2dNative|ExtractImagePatches|"
    "FakeQuantWithMinMaxVars|FusedBatchNormV3|GatherV2|MaxPool|Pow|QuantizeV2|QuantizedAdd|ResizeBicubic|ScatterNd|"
    "Softmax|SpaceToBatchND|StridedSlice|Sum|TopKV2|UniformQuantizedDot"
)

# For each slow test, the cases that stay quick: so many, evenly spread, or those whose ids match a pattern.
# A test belongs here once its cases take over about ten seconds together.
QUICK_CASES = {
    "test_algorithms.py": {
        "test_any_candidate": 1,
        "test_any_integer_candidate": 3,
        "test_extreme_pixels_reach_only_their_own_outputs": 3,
    },
    "test_checks.py": {"test_a_bad_value_is_refused_at_run_time_as_while_compiling": 4},
    "test_choosing.py": {"test_the_largest_of_extreme_and_ordered_integers": 1},
    "test_cli.py": {"test_int8_resnet_under_irees_own_runner": 0},
    "test_compare_ir.py": {"test_trees_that_differ_only_in_names_are_the_same": 0},
    "test_conformance.py": {
        "test_generated_kernels": "Conv2D",
        "test_layer_sized_cases_compile_for_cuda": 0,
        "test_layers_reach_the_rarer_kernels": 2,
        "test_on_irees_own_code_generator": "XlaSplitND",
        "test_on_older_instruction_sets": 0,
        "test_op": f".*-({_HEADLINE})|cpu-({_OTHERS})",
    },
    "test_conformance_open_sizes.py": {"test_what_stays_fixed": 12},
    "test_conformance_faults.py": {
        "test_a_crash_is_that_cases_result": 0,
        "test_a_failure_is_shrunk_and_irees_runner_repeats_it": 0,
        "test_a_hang_is_that_cases_result_and_leaves_no_process": 0,
        "test_the_default_cases_catch": 1,
        "test_the_default_cases_need_each_guard_of_a_fast_algorithm": 1,
    },
    "test_deploying.py": {"test_the_dask_example_runs_and_listens_only_on_loopback": 0},
    "test_docs.py": {"test_a_pages_examples_run": r"README\.md"},
    "test_open_extents.py": {
        "test_a_deep_layer_has_versions_for_small_and_large_images": 0,
        "test_any_candidate": 0,
        "test_convolutions": 1,
        "test_filter_gradients": 1,
        "test_moves_and_reductions": 1,
    },
    "test_open_models.py": {
        "test_deeplab": 0,
        "test_fsrcnn": 1,
        "test_int8_resnet": 0,
        "test_an_unrolled_bidirectional_lstm": 0,
    },
    "test_fusion.py": {"test_random_networks": 4},
    "test_gpu_algebra.py": {"test_all_on_cuda": 0},
    "test_gpu_kit.py": {"test_a_kit_replays_conformance": 0},
    "test_gpu_kernels.py": {
        "test_convolutions_in_any_tiling_write_no_copy_of_the_image": "float32-vulkan.*",
        "test_emulated": 0,
        "test_int8_resnet": 0,
    },
    "test_iree_faults.py": {
        "test_the_fault_is_still_there": 2,
        "test_the_workaround_gives_the_right_result": 8,
        "test_open_sizes_work_only_with_the_workaround": 2,
    },
    "test_jax_programs.py": {"test_as_jax": 6, "test_symbolic_dimensions_stay_open": 1},
    "test_keras_files.py": {
        "test_a_recurrent_model_takes_any_length": 0,
        "test_keras_2": r"plain\.h5",
        "test_the_other_process_is_quiet_and_passes_refusals_on": 0,
        "test_a_published_file_with_an_open_image_size": 0,
    },
    "test_open_shapes.py": {
        "test_open_sizes_compile_for_cuda": 0,
        "test_open_sizes_give_what_fixed_ones_do": "products-.*",
    },
    "test_loops.py": {
        "test_a_list_grows_for_steps_that_follow_from_shapes": 1,
        "test_checks_in_a_body_end_the_loop": 1,
        "test_keras_layers_from_a_saved_model": 0,
        "test_lists_are_values_though_written_in_place": "cpu",
        "test_nested_loops_and_conditionals": "frames",
        "test_recurrences_with_open_sizes": 0,
    },
    "test_mishaps.py": {"test_a_stopped_compile_leaves_nothing_behind": 1},
    "test_model_files.py": {"test_a_mutated_graph_gives_a_plan_or_an_error": 0},
    "test_models.py": {"test_jax_export": 2, "test_keras": 0},
    "test_neon.py": {"test_compiles": 1, "test_runs": 0},
    "test_numerics.py": {"test_functions_are_precise_at_every_scale": "float32.*"},
    "test_open_sizes.py": {"test_one_module_serves_any_batch": 1, "test_one_module_serves_any_picture": "slices-True"},
    "test_packaging.py": {"test_the_documented_install_without_the_compiler": 0},
    "test_pairing.py": {"test_any_candidate": 0},
    "test_published_graphs.py": {"test_outputs": "dl4j_ae_00|model_fsrcnn.*"},
}


def mark_slow(items):
    tests = defaultdict(list)
    for item in items:
        tests[item.path.name, item.originalname].append(item)
    for (file, test), cases in tests.items():
        if (quick := QUICK_CASES.get(file, {}).get(test)) is not None:
            for case in set(cases) - set(_chosen(cases, quick)):
                case.add_marker(pytest.mark.slow)


def _chosen(cases, quick):
    if isinstance(quick, str):
        return [case for case in cases if re.fullmatch(quick, case.callspec.id)]
    # From the end, where this processor's own instruction set comes.
    return [cases[-1 - i * len(cases) // quick] for i in range(quick)]
