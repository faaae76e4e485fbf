"""The wording of every code, as a template for `str.format`. Rewording one never changes a verdict or a number."""

from parity_tests.comparison.codes import Cause, Note, Reason, Section, Title
from parity_tests.comparison.messages import Code

TEMPLATES: dict[Code, str] = {
    Section.FIRST_DIFFERENCE: "First difference",
    Section.EXPLICIT_DRAWS: "With given draws",
    Section.GPU: "On a GPU",
    Section.LAYERS: "Layers",
    Section.MAIN_CONDITION: "In training, on batches of 64",
    Section.MIXFEAT: "MixFeat",
    Section.MIXING: "Mixing",
    Section.NETWORKS: "Networks",
    Section.OPTIMIZERS: "Optimisers",
    Section.OTHER_CONDITIONS: "Under other conditions",
    Section.RECORDING: "Against the recording",
    Section.SCHEDULE: "Schedule",
    Section.TENSORS: "Tensors",
    Section.WHOLE_MODEL: "Whole model",
    Title.AFTER_LAYER: "after {layer}",
    Title.ALL_SAMPLES_MIXED: "every sample is mixed",
    Title.ALL_SCALAR_DRAWS: "single draws from 0 to 1",
    Title.ALL_SITE_DRAWS: "draws of all sites",
    Title.ANY_LR_CHANGE: "a change of lr",
    Title.AT_INFERENCE: "at inference",
    Title.AT_INFERENCE_AFTER_TRAINING: "at inference after training",
    Title.AT_OR_BEFORE_LAYER: "{layer}, or what precedes it",
    Title.AT_STEP: "at step {step}",
    Title.BACKWARD: "backward",
    Title.BATCH: "the batch",
    Title.BATCH_NORM: "BatchNorm",
    Title.BEFORE_LAYER: "before {layer}",
    Title.BETWEEN_OPERATIONS: "between two operations",
    Title.CASE: "{name} ({dtype})",
    Title.CASE_IN_DTYPE: "{name}, {dtype}",
    Title.CHAINER_TESTS: "the tests that need Chainer",
    Title.CHANNEL: "channel",
    Title.CHANNELS: "the channels",
    Title.CHECKPOINTS: "the two checkpoints",
    Title.CLASSIFIER_LOSS: "the Classifier's loss",
    Title.COEFFICIENT_DISTRIBUTION: "distribution of the coefficients",
    Title.COEFFICIENT_PRECISION: "the coefficients keep their precision",
    Title.CONVOLUTION: "convolution",
    Title.CUDA_AND_CUPY: "CUDA and CuPy",
    Title.CUSTOM_PARAMETERS_NEAR: "own parameters near {value:g}",
    Title.DEAD_MATRICES: "{names}",
    Title.DRAW: "draw",
    Title.DRAWS: "the draws",
    Title.ELEMENT: "element",
    Title.FORWARD: "forward",
    Title.FRESH_AFTER_MODE_SWITCH: "draws are fresh after a mode switch",
    Title.FRESH_AFTER_OTHER_BATCH: "draws are fresh after another batch size",
    Title.FROZEN_VALUES: "the unequal values of the frozen {names}",
    Title.GAUSSIAN_NOISE: "the noise is normal and independent",
    Title.GENERATED_CASES: "generated cases",
    Title.GRADIENT: "gradient",
    Title.GRADIENTS: "gradients",
    Title.GRADIENT_TO_INPUT: "gradient back to the {name}",
    Title.GRADIENT_TO_LAYER: "gradient back to {layer}",
    Title.INCOMING_GRADIENT: "the incoming gradient",
    Title.INDEPENDENT_ACROSS_CALLS: "draws are fresh at each call",
    Title.INDEPENDENT_ACROSS_INSTANCES: "instances draw independently",
    Title.INDEPENDENT_ACROSS_SAMPLES: "draws are independent across samples",
    Title.INFERENCE: "inference",
    Title.INPUT: "the input",
    Title.INPUT_GRADIENT: "the gradient of the {name}",
    Title.INPUT_GRADIENTS: "the input's gradient",
    Title.IN_MODE: "{mode}, {variant}",
    Title.IN_PLACE_CHANGES: "nothing is changed in place",
    Title.IN_SECOND_CALL: "in a second call",
    Title.IN_TRAINING: "in training",
    Title.IN_TRAINING_AFTER_INFERENCE: "in training again",
    Title.ITS: "its",
    Title.LARGE_GRADIENTS: "gradients from 1 to 1e6",
    Title.LARGE_WEIGHTS: "large weights and gradients",
    Title.LATER_LR_CHANGES: "later changes of lr",
    Title.LAYER: "layer",
    Title.LAYER_INPUT: "input of {layer}",
    Title.LAYER_PAIR: "{reference} ↔ {port}",
    Title.LOCATION_OR_LAYOUT: "{location}, or the change of layout before {layer}",
    Title.LAYOUT: "the layout",
    Title.LEARNED_SCALE: "a learned scale, other shapes",
    Title.LINEAR_LAYER: "linear layer",
    Title.LIVE_REFERENCE: "{framework} {version}, live",
    Title.LR_CHANGE: "with lr times {factor:g} from step {step}",
    Title.MATRIX_FORM: "the matrix form of eq. 1",
    Title.MATRIX_FORM_REFERENCE: "the matrix form of eq. 1, checked against {reference}",
    Title.MISSING_GRADIENTS: "missing gradients",
    Title.MODEL: "the {framework} model",
    Title.NO_WEIGHT_DECAY: "no weight decay",
    Title.NUMPY_RULE_REFERENCE: "the rule in NumPy, checked against {reference}",
    Title.OFTEN: "often",
    Title.ONLY_IN: "{name} ({framework} only)",
    Title.ON_BATCH_OF: "on a batch of {size}",
    Title.ON_DEVICE: "{title} [{device}]",
    Title.ON_EXACT_ZEROS: "at inference, on exact zeros",
    Title.ON_ID: "on the id {id}",
    Title.ON_SAMPLE_SHAPE: "on samples of shape {shape}",
    Title.ON_THE_INPUT: "on the input",
    Title.OTHER_CONDITIONS: "other shapes, types and orders of calls",
    Title.OTHER_RANKS: "tensors of ranks 1 to 5, small and large",
    Title.OTHER_SETTINGS: "other settings",
    Title.OTHER_SHAPES: "other shapes",
    Title.OTHER_SIZES: "sizes other than that of --inputs",
    Title.OTHER_STRENGTH: "{option} = {value:g}",
    Title.OUR_PORT: "torch_port on PyTorch {version}",
    Title.OUTPUT: "the {name}",
    Title.OUTPUTS: "outputs",
    Title.OUTPUT_LAYOUT: "the layout of the {name}",
    Title.PAIRING: "the pairing",
    Title.PAPER_SETTINGS: "the paper's settings",
    Title.PARAMETERS: "parameters",
    Title.PARAMETER_GRADIENT: "the gradient of {name}",
    Title.PART_OF_CASE: "{name}: {part}",
    Title.PATH_TO_OUTPUT: "path to the {name}",
    Title.PERMUTATION: "the permutation",
    Title.POSITION: "position",
    Title.RANDOM_NUMBERS: "random numbers",
    Title.RARELY: "seldom",
    Title.RECORDED_CASES: "recorded {kind} cases",
    Title.RECORDED_REFERENCE: "a recording of {name}",
    Title.REFERENCE_ON_CUPY: "the reference on CuPy",
    Title.REFERENCE_SETTINGS: "the reference's settings",
    Title.RUNNING_MEAN: "running mean",
    Title.RUNNING_STATISTICS: "running statistics",
    Title.RUNNING_VARIANCE: "running variance",
    Title.SAMPLED_NOISE: "its own noise",
    Title.SCALAR_DRAWS_AT: "single draws at {value:.4g}",
    Title.SCALAR_PARAMETER: "a scalar parameter",
    Title.SCHEDULE: "the schedule",
    Title.SCHEDULED_CHANGE: "around the schedule's change at step {step:,}",
    Title.SCHEDULE_OF: "{setting} at each step, in the group of {parameter}",
    Title.SECOND_STEP: "a second step",
    Title.SITE: "site {location}",
    Title.SITES: "MixFeat sites",
    Title.SITE_DRAWS: "draws {location}",
    Title.SITE_INDEPENDENCE: "sites draw independently",
    Title.SMALL_GRADIENTS: "gradients from 0 to 1e-3",
    Title.SOME_RESULTS: "{count} of {total} results {call}",
    Title.STATE: "state",
    Title.STATE_AFTER_CALL: "{name} afterwards",
    Title.STATE_AT_INFERENCE: "at inference, {name}",
    Title.STEPS: "{count:,} steps",
    Title.STEP_FORWARD: "step {step}, the forward pass",
    Title.STEP_GRADIENT: "step {step}, the gradient",
    Title.STEP_LOSS_NORMALIZATION: "step {step}, the loss's normalisation",
    Title.STEP_UPDATE: "step {step}, the update",
    Title.THREE_CYCLE: "pinned 3-cycle",
    Title.TRAINING: "training",
    Title.TWO_PARAMETER_GROUPS: "two parameter groups",
    Title.UNIFORM_PERMUTATION: "the permutation is uniform",
    Title.UNUSED_IN_BOTH_MODELS: "{name} (unused in both models)",
    Title.UNUSED_IN_ONE_MODEL: "{name} (unused in {framework})",
    Title.USER_REFERENCE: "{name} on {framework} {version}",
    Title.VALUES_NEAR: "values near {scale:g}",
    Title.WEIGHT_DECAY: "weight decay",
    Title.WHOLE_MODEL: "whole model {call} ({stage})",
    Title.WITH_USER_WEIGHTS: "{call}, with the given weights",
    Title.WITH_SCALED_LOSS: "{call}, with the loss times {factor:,}",
    Reason.ALL_SITES_MISSING: "all {count} sites are missing",
    Reason.AMBIGUOUS_DECAY: (
        "cannot infer whether {name} sets it. Name a function that takes weight_decay and passes it on."
    ),
    Reason.ARGUMENT: "{name} = [{values}]",
    Reason.BEFORE_ANY_CALL: "before any call, {name} {reason}",
    Reason.CALLS_CORRELATED: "successive calls are correlated",
    Reason.CALLS_SHARE_DRAWS: "two calls have matching draws for {count} samples",
    Reason.CALLS_SHARE_PARTNERS: "two calls share {count} partners",
    Reason.CALLS_WITHOUT_NOISE: "{count} calls add no noise",
    Reason.COEFFICIENTS_DEPEND_ON_INDEX: "coefficients depend on the index of the sample or of its partner",
    Reason.DEPENDS_ON_EARLIER_CHECKS: "assumes the checks above",
    Reason.DIRECTION_NOT_UNIFORM: "the direction of (a, b) is not uniform",
    Reason.DRAWN_IN_BACKWARD: "depends on numbers that are drawn in the backward pass. Draw them in the forward pass.",
    Reason.DRAWS_ARE_ARGUMENTS: "the port takes them as arguments; verify its layer too",
    Reason.DRAWS_ARE_FLOAT16: "{count:,} of {total:,} draws are float16 numbers",
    Reason.DRAWS_AUTOCORRELATED: "a sample's draws in successive calls are correlated",
    Reason.DRAWS_CORRELATED_IN_BATCH: "the draws within a batch are correlated",
    Reason.DRAWS_NOT_RECOVERABLE: "they cannot be recovered from a wrong forward",
    Reason.DRAWS_RECOVERED: "draws recovered and replayed",
    Reason.DRAWS_REPEAT_ACROSS_CALLS: "{count:,} of {total:,} draws repeat an earlier call's",
    Reason.DRAWS_REPEAT_IN_BATCH: "{count:,} of {total:,} draws repeat another of their batch",
    Reason.DRAWS_UNMATCHED: (
        "{call}, the port's draws cannot be matched with the reference's, and {count} calls of each show no difference"
        " in distribution. Draw the same shapes in the same order, from the global generator, or leave training out "
        "with --inference-only."
    ),
    Reason.DRAWS_UNREADABLE_IN_SCENARIO: (
        "the outputs differ, and the port's draws cannot be read here, as they can in the other calls. Look for a cap "
        "or a threshold in its mixing, or let it draw from the global generator."
    ),
    Reason.DTYPE_MISMATCH: "has dtype {actual}, expected {expected}",
    Reason.EFFECTS_COMPARED: "its effects were compared",
    Reason.ELEMENT_NOT_FINITE: "element [{index}] is {value}",
    Reason.EMPTY_ARRAY: "has no elements to compare",
    Reason.EXTRA_PARTNER: (
        "output {output} holds {weight!s} of sample {sample}, expected 0: no (a, b, perm) gives this output"
    ),
    Reason.FIRST_AT_STEP: "first after step {step}, where {reason}",
    Reason.FIRST_AT_STEP_AND_RATE: "first after step {step} (lr {lr:g}), where {reason}",
    Reason.FIXED_POINT_SCALE: "fixed points have the wrong scale",
    Reason.FLOAT32_ONLY: "the port works in float32 only",
    Reason.FORWARD_MUST_AGREE: "forward must be fixed first",
    Reason.GRADIENT_ALWAYS_ZERO: (
        "the gradient is 0 with all the weights and inputs tried, so a fault in this part would have no effect. Give "
        "--weights or --inputs with which it is not."
    ),
    Reason.HAS_GRADIENT: "{name} gets a gradient",
    Reason.HOOK_USES_ITERATOR: (
        "the steps differ, but a hook or schedule refers to an iterator or generator, which cannot be rewound "
        "between runs. Keep its position in a number."
    ),
    Reason.ILL_CONDITIONED: "rounding alone moves the {framework} model's result by over 1%",
    Reason.INFERENCE_ONLY: "--inference-only",
    Reason.INNER_R_RANGE: "r' ranges from {low:.3g} to {high:.3g}, not -0.5 to 0",
    Reason.INPUTS_NOT_RESIZED: "--input tries other sizes",
    Reason.INSTANCES_NOT_REBUILT: "they may be weights or a wrong table. Pass classes or factories, or equal values",
    Reason.IN_CALL: "{call}, {subject} {reason}",
    Reason.IN_CHECK: "{check}: {reason}",
    Reason.IN_SCENARIO: "{scenario}: {reason}",
    Reason.KIND_NOT_REQUESTED: "not one of the requested kinds",
    Reason.LR_SET_BY_HOOK: "a hook sets lr. To have it compared at every step, return it as the setup's schedule",
    Reason.LR_UNREADABLE: (
        "the PyTorch optimiser has no lr in param_groups. Give --constant-lr if training never changes it."
    ),
    Reason.MAGNITUDES_AUTOCORRELATED: "the magnitudes of a sample's draws in successive calls are correlated",
    Reason.MAGNITUDE_DEPENDS_ON_DIRECTION: "the magnitude of (a, b) depends on its direction",
    Reason.MISSING: "is missing",
    Reason.MISSING_GRADIENTS_ARE_SKIPPED: "they are skipped, as in PyTorch; Chainer counts them as zeros",
    Reason.MISSING_GRADIENTS_ARE_ZERO: "they count as zeros, as in Chainer",
    Reason.MODIFIED: "{name}'s {reason}",
    Reason.NEIGHBORS_CORRELATED: "neighbours along axis {axis} are correlated",
    Reason.NEVER_MIXES: "mixes nothing in {count} steps",
    Reason.NOISE_CORRELATED_ACROSS: "{name} is correlated across {axis}",
    Reason.NOISE_CORRELATED_WITH_INPUT: "the noise is correlated with the input",
    Reason.NOISE_IS_ONE: "{name} is 1 throughout in {count} of {total} calls",
    Reason.NOISE_NOT_RECOVERABLE: "it cannot be recovered from a wrong output",
    Reason.NOISE_RANGE: (
        "{name} ranges from {low:.3f} to {high:.3f} with σ = {measured:.3g}, expected 1 ± {half_width:.3f}"
    ),
    Reason.NOISE_REPEATS: "{repeat_count} of {call_count} calls repeat another call's noise",
    Reason.NOISE_REQUIRED: "the port must be given its noise",
    Reason.NOISE_VARIES_WITHIN_MAP: (
        "equal input pixels of one feature map give unequal outputs in {fraction:.0%} of maps"
    ),
    Reason.NOTHING_COMPARED: "nothing was compared",
    Reason.NOT_COMPARABLE: "cannot be compared: {reason}. Try --inputs and --weights.",
    Reason.NOT_EQ_1: "is not X + a X + b F(X)",
    Reason.NOT_IN_REFERENCE: "is not in the reference",
    Reason.NO_COUNTERPART: "{name} {shape} has no counterpart",
    Reason.NO_CUPY: "no CuPy, so it ran on NumPy",
    Reason.NO_GPU: "no GPU",
    Reason.NO_NOISE_ADDED: "Y - X is 0",
    Reason.NO_OBSERVED_EFFECT: "{reason}, and no call shows its effect. Remove it, or see --map.",
    Reason.NO_OBSERVED_PARTNER: "no sample has an observable partner",
    Reason.NO_TRAINING_FLAG: "the port takes no training flag",
    Reason.OF_SUBJECT: "{subject} {reason}",
    Reason.ONLY_PORT_RAISES: (
        "the {framework} model has a result, but the port raises {error_type} ({message}). {workaround}"
    ),
    Reason.OPTIMIZER_RAISES: "an optimiser raises {error_type}",
    Reason.OTHER_CONTAINER: (
        "{reason}, so the models return their results in different containers. Return the same tensors from a wrapper."
    ),
    Reason.OTHER_DISTRIBUTION: "{call}, the {name} has another distribution",
    Reason.OUTLYING_DRAW: "one draw is {distance:.3g} σ from 0",
    Reason.PARTNER_DEPENDS_ON_INDEX: "a partner depends on the sample's index in the batch",
    Reason.PART_FAILED: "{part}{separator}{reason}",
    Reason.NDARRAYS_ONLY: "the {framework} model takes only plain arrays",
    Reason.OUTPUT_REARRANGED: "its time steps are compared in one layout; the {role}'s are rearranged ({operation})",
    Reason.PORT_CREATES_GROUPS: "the port makes its own groups",
    Reason.PORT_DRAWS_REPEAT: "{repeat_count} of the port's {count} draws repeat an earlier one",
    Reason.PORT_HAS_NONE: "the port has none",
    Reason.PORT_RAISES: "the port raises {error_type}",
    Reason.PORT_TAKES_NO_LABELS: "the port takes no labels, so it is compared with the predictor",
    Reason.RANK_4_ONLY: "the port is written for rank 4",
    Reason.RECORDING_USED: "the recording is used instead",
    Reason.REFERENCE_NOT_FINITE: "the {framework} model itself gives NaN or infinity",
    Reason.REFERENCE_RAISES: "the {framework} model raises {error_type}",
    Reason.REFERENCE_UNDERFLOWS: "the {framework} model itself takes the logarithm of a value that underflows",
    Reason.R_SIGN_BIASED: "{fraction:.0%} of r are positive",
    Reason.R_SUMS_TO_ZERO: "the r of {count} of {total} batches sum to 0",
    Reason.SAMPLES_UNCHANGED: "{count:,} of {total:,} samples are returned unchanged",
    Reason.SCALE_IGNORED: "the port ignores BatchNorm's scale, which the paper fixes at 1",
    Reason.SCHEDULE_MISMATCH: "at step {step:,} it is {actual:.8g}, expected {expected:.8g}",
    Reason.SCHEDULE_PAST_END: (
        "{reason}, but training may have ended by then. Give its number of iterations with --schedule-steps."
    ),
    Reason.SCHEDULE_RAISES: "a schedule raises before step {step:,}. If training ends sooner, give --schedule-steps.",
    Reason.SCHEDULE_TIME_SCALE: (
        "stepped after every iteration, the scheduler takes {scale:g} times as long as the reference's schedule. "
        'Return it with its trigger, as in (scheduler, (1, "epoch")), or give --epoch-length.'
    ),
    Reason.SCHEDULE_UNREADABLE: "the schedules change no hyperparameter that both optimisers have",
    Reason.SEED_FIXED_BY_TARGET: "the layer takes a seed, which the target does not accept as `seed`",
    Reason.SEED_REJECTED: (
        "instances draw the same numbers by default, and the port raises {error_type} when given a seed or a "
        "generator. Name a function that takes an integer `seed` and returns the layer."
    ),
    Reason.SHAPE_MISMATCH: "has shape {actual}, expected {expected}",
    Reason.SIGMA_MISMATCH: "σ measures {measured:.4g}, expected {sigma:g}",
    Reason.SIGNIFICANT: "{reason} (p = {p_value:.1g})",
    Reason.SIGNIFICANT_BEYOND_RANGE: "{reason} (p < 1e-300)",
    Reason.SITES_SHARE_DRAWS: "the sites {first} and {second} have the same draws at every step",
    Reason.SITES_SHARE_NUMBERS: "the same numbers give the same mixing",
    Reason.SMALLEST_FAILING_CASE: "{reason}. Smallest failing case, of shape {shape}: {arguments}",
    Reason.SMALL_INPUT_MALFORMED: "the output for a small input has the wrong shape or is not finite",
    Reason.SUCCESSIVE_CALLS_SHARE_PARTNERS: "successive calls share partners",
    Reason.SUM_NOT_ZERO: "a + b reaches {value:.3g}, expected 0",
    Reason.TOO_MANY_PAIRINGS: (
        "the layers can be paired in too many ways to try them all. Give the layout with --map, or the layers with "
        "--pair."
    ),
    Reason.TRAINING_ONLY: "the port is for training only; verify its wrapper too",
    Reason.U1_AND_U2_CORRELATED: "u1 and u2 are correlated",
    Reason.UNKNOWN_LAYOUT: (
        "{reference} may be {port} in another layout. Give the layout with --map, or the layers with --pair."
    ),
    Reason.UNOBSERVED_PARTNER_COUNT: (
        "{count:,} of {total:,} samples have no observable partner, expected about {expected:,.0f}"
    ),
    Reason.UNPAIRED_RANDOM_BUFFER: (
        "is filled at random, and has no counterpart. Give the layout with --map, or the layers with --pair."
    ),
    Reason.UNREADABLE_OUTPUT: "is a {type_name}, in which no tensor can be read. Return its tensors from a wrapper.",
    Reason.UNSAVED_RANDOMNESS: (
        "two constructions give different outputs from the same weights. Register what they draw as a buffer."
    ),
    Reason.USED_BY_NO_CALL: "no call uses it",
    Reason.VALUE_MISMATCH: (
        "element [{index}] is {actual!s}, expected {expected!s} ± {tolerance:.2g}; {mismatch_count:,} of {count:,} "
        "differ"
    ),
    Reason.WITHIN_FLOAT32_ROUNDING: (
        "differs by no more than float32's rounding, though no float32 number was seen. If a constant is rounded in "
        "only one model, give both the same."
    ),
    Reason.WRONG_CYCLE_LENGTHS: "its cycles have the wrong lengths",
    Reason.WRONG_MAGNITUDE_DISTRIBUTION: "the magnitudes of the draws have the wrong distribution",
    Reason.WRONG_NOISE_DISTRIBUTION: "the noise has the wrong distribution",
    Cause.ACTIVE_AT_INFERENCE: "the layer still mixes or adds noise at inference",
    Cause.ALL_OF: "{causes:; and }",
    Cause.A_IS_ZERO: "a is always 0: the term r cos θ X is missing",
    Cause.A_TERM_MISSING: "the term a X is missing",
    Cause.BACKWARD_A_TERM_MISSING: "the term a G is missing from backward, as if a X were detached",
    Cause.BACKWARD_B_SCALED: "backward has the wrong coefficients: its b is {ratio:.3g} times the forward's",
    Cause.BACKWARD_COEFFICIENTS_SWAPPED: "a and b are swapped in backward",
    Cause.BACKWARD_IDENTITY_TERM_MISSING: "the term G itself is missing from backward",
    Cause.BACKWARD_NOT_LINEAR: "backward is not linear in the incoming gradient, or differs from feature to feature",
    Cause.BACKWARD_NOT_PERMUTED: "backward does not permute; eq. 2 applies the inverse permutation to b G",
    Cause.BACKWARD_NOT_TRANSPOSED: (
        "backward repeats the forward mixing; eq. 2 is its transpose, with the inverse permutation"
    ),
    Cause.BACKWARD_PARTNER_SIGN: "the partner's term has the wrong sign in backward",
    Cause.BACKWARD_PERM_NOT_INVERTED: "backward permutes by perm; eq. 2 needs its inverse",
    Cause.BACKWARD_USES_OTHER_DRAWS: "backward uses other draws than forward; eq. 2 needs the same r, θ and perm",
    Cause.BACKWARD_USES_UNPERMUTED_B: "backward uses a sample's own b; eq. 2 permutes b G, not G alone",
    Cause.BATCH_NORM_EPS: "BatchNorm eps is about {measured:.2g}; the reference has {eps:g}",
    Cause.BATCH_OF_ONE_UNCHANGED: "a batch of one is returned unchanged; eq. 1 scales it by 1 + a + b",
    Cause.BATCH_REVERSED: "the batch is reversed; the paper's permutation is uniform",
    Cause.BATCH_ROLLED: "the batch is rolled; the paper's permutation is uniform",
    Cause.BATCH_STATISTICS_AT_INFERENCE: "batch statistics are used at inference",
    Cause.BETA_NOT_FOLDED: (
        "Beta(α, α) is not folded; r' = |Beta(α, α) - 0.5| - 0.5 gives the sample itself the larger weight"
    ),
    Cause.BIASED_RUNNING_VARIANCE: "the running variance is updated with the biased variance",
    Cause.CALL_STATE_OVERWRITTEN: "a call's draws or output are kept on the layer, and the next call overwrites them",
    Cause.CHANNEL_COUNT: "the number of channels, features or groups differs: the other model has {shape}",
    Cause.CHANNEL_DROPOUT: "the port has a dropout of channels; the reference drops single elements",
    Cause.CHECKPOINTS_DIFFER: "the two files hold other weights; `mixfeat convert` makes one from the other",
    Cause.COEFFICIENTS_SWAPPED: "a and b (cos and sin) are swapped, which is not eq. 1 for given draws",
    Cause.CONSTANT_DIFFERS: "a buffer that no call changes is part of the function, and its values differ",
    Cause.CYCLE_LENGTHS_BIASED: "some cycle lengths are over-represented; the paper's permutation is uniform",
    Cause.DECAY_SUBTRACTED: "weight decay is subtracted from the parameter; the reference adds it to the gradient",
    Cause.DECAY_TIMES_LR: "weight decay is multiplied by lr, as in PyTorch's AdamW; Chainer's weight_decay_rate is not",
    Cause.DECAY_USED_AS_MOMENTUM: "the running statistics keep 0.1 of their value; the reference keeps 0.9",
    Cause.DERANGEMENT: (
        "no sample is ever its own partner (a derangement); the paper's permutation is uniform, fixed points included"
    ),
    Cause.DRAWS_DEPENDENT_IN_BATCH: (
        "the draws of a batch depend on one another; the paper draws each sample's independently"
    ),
    Cause.DRAWS_IN_HALF_PRECISION: "the draws are rounded to float16 or bfloat16; the reference keeps float32",
    Cause.DRAWS_KEPT: "r or θ is kept from one call to the next; the paper resamples both at each call",
    Cause.DRAWS_NOT_NORMAL: "the draws are not normal",
    Cause.DRAWS_PARTLY_KEPT: (
        "r or θ is kept from one call to the next, in whole or in part; the paper resamples both at each call"
    ),
    Cause.DRAWS_REUSED: (
        "draws are reused between calls, or the generator is reseeded; the paper resamples them at each call"
    ),
    Cause.DRAWS_SHARED_BETWEEN_SITES: (
        "draws are shared between sites ({draws}); the paper samples new ones at each site"
    ),
    Cause.DRAWS_VARY_AND_ARE_SHARED: (
        "draws are made for each {unit}, and shared across the batch; the paper draws one r and one θ per sample"
    ),
    Cause.DRAWS_VARY_WITHIN_SAMPLE: "draws are made for each {unit}; the paper draws one r and one θ per sample",
    Cause.DROPOUT_COUNT: "the number of dropouts is {actual}; the reference has {expected}",
    Cause.DTYPE_CHANGED: "a {expected} input gives {actual}; the result must keep the input's dtype",
    Cause.EVAL_NOT_UNDONE: "train() does not undo eval(): {cause}",
    Cause.EXTRA_CLIPPING: "the gradient's norm is clipped at {threshold:g}; the reference's is not",
    Cause.EXTRA_SITE: "an extra site: the reference does not mix {location}",
    Cause.EXTRA_TENSOR: "the port learns a {role} here; the reference has none",
    Cause.FIRST_DRAW_BROADCAST: "the first sample's draws are used for the whole batch",
    Cause.FIXED_POINT_RATE: "a sample is its own partner too {frequency}; the paper's permutation is uniform",
    Cause.FIXED_POINT_SPECIAL_CASED: "a sample that is its own partner is special-cased; eq. 1 scales it by 1 + a + b",
    Cause.FLOAT64_COMPUTED_IN_FLOAT32: "precision is lost: a float64 input is computed in float32",
    Cause.FOLLOWS_FROM_ABOVE: "it follows from the differences above",
    Cause.FORWARD_PERM_INVERTED: "forward uses the inverse of perm; F(X)[i] is X[perm[i]]",
    Cause.FORWARD_USES_PARTNER_B: "the partner's coefficient is taken from the partner, not from the sample",
    Cause.HALF_WIDTH_IS_SIGMA: "u is uniform on 1 ± σ; a standard deviation of σ needs 1 ± √3 σ",
    Cause.HYPERPARAMETER_IGNORED: "the port ignores its {name} argument, and keeps {value:g}",
    Cause.IDENTITY_TERM_MISSING: "X itself is missing from the sum; eq. 1 is X + a X + b F(X)",
    Cause.IGNORES_EXPLICIT_DRAWS: "the layer returns its input unchanged",
    Cause.IID_FAMILY: "a and b are independent normals, which is i.i.d.-MixFeat",
    Cause.INITIAL_AND_BIASED_RUNNING_VARIANCE: (
        "the running variance starts at 1, and is updated with the biased variance"
    ),
    Cause.INITIAL_RUNNING_VARIANCE: "the running variance starts at 1; the reference's starts at 0",
    Cause.INITIAL_VALUE: "the initial {buffer} is {actual:g}; the reference has {expected:g}",
    Cause.INNER_R_DISTRIBUTION: "r' is not |Beta(α, α) - 0.5| - 0.5",
    Cause.INNER_R_NEAR_ZERO: "r' is near 0 too {frequency} for α = {alpha:g}",
    Cause.INNER_R_SIGN: "r' has the wrong sign, so the layer extrapolates; r' is from -0.5 to 0",
    Cause.INSTANCES_SHARE_SEED: "every instance draws the same numbers, so a network's sites are not independent",
    Cause.INVOLUTION: "samples are swapped in pairs (an involution); the paper's permutation is uniform",
    Cause.KERNEL_SIZE: "the kernel size differs: the other model has {shape}",
    Cause.LAYER_LEARNS: "the layer learns; the reference has no parameters, and its σ is a constant",
    Cause.LAYER_NOT_LINEAR: "the layer is not linear in its input, or does not treat all of a sample's features alike",
    Cause.LINE_FAMILY: "a = -b with a normal r, which is 1D-MixFeat",
    Cause.LOSS_SCALED: "the loss is {factor:.6g} times the reference's, as a sum is a mean's",
    Cause.MANY_RESULTS_MISSING: "the results lack {keys} and more",
    Cause.MISSING_TENSOR: "the {role} is missing; the reference has one",
    Cause.MIXED_RESULT_DTYPES: "a case's results must be all float32 or all float64",
    Cause.MIXES_IN_SOME_CALLS: "mixing is applied in only {fraction:.0%} of calls; the paper mixes at every call",
    Cause.MODIFIED_IN_PLACE: "{name} is changed in place",
    Cause.NOISE_AT_INFERENCE: "the noise is applied at inference",
    Cause.NOISE_CHANGES_GRADIENT: "the noise scales or depends on the input; added noise leaves the gradient as it is",
    Cause.NOISE_DEPENDS_ON_INPUT: "the noise depends on the input; eq. 10 adds independent noise",
    Cause.NOISE_DEPENDS_ON_LAST_CALL: "the noise depends on the last call's",
    Cause.NOISE_IN_SOME_CALLS: "noise is applied in only some calls",
    Cause.NOISE_NOT_NORMAL: "the noise is not normal with mean 0",
    Cause.NOISE_NOT_UNIFORM: "the noise is not uniform (normal or Bernoulli, perhaps); u is uniform on 1 ± √3 σ",
    Cause.NOISE_PER_ELEMENT: "noise is drawn for each element; the method draws one u for each sample and channel",
    Cause.NOISE_REUSED: "the noise is reused between calls, or the generator is reseeded; each call samples new noise",
    Cause.NOISE_SHARED_ACROSS: "the noise is shared across {axis}; the method draws one u for each sample and channel",
    Cause.NOISE_SHARED_ALONG_AXIS: "the noise is shared along axis {axis}; eq. 10 draws it for each element",
    Cause.NOISE_SHARED_BY_CONVOLUTIONS: "both convolutions get the same noise; each draws its own",
    Cause.NOT_IDENTITY_AT_INFERENCE: "the layer is not the identity at inference",
    Cause.NOT_ZERO_SUM: "a is not -b; this variant is X + r (X - F(X))",
    Cause.NO_CASE_RESULTS: "the port wrote no results for this case; --kind limits the check to what it implements",
    Cause.NO_MIXFEAT: "the port has no MixFeat, or it is switched off in training",
    Cause.NO_NCMN_GRADIENT: "no gradient reaches the input or a given layer; it must be the clean pass's",
    Cause.NO_NOISE: "no noise is drawn",
    Cause.NO_PARTNER: "no sample is mixed with another: b is 0, or the batch is not permuted",
    Cause.NO_SUCH_LAYER: "the {role} has no such {kind}, or shares another's weights",
    Cause.ONE_DRAW_PER_BATCH: "one {names: and one } for the whole batch; the paper draws one per sample",
    Cause.ONLY_FIRST_GROUP_UPDATED: "only the first parameter group is updated",
    Cause.OTHER_OUTPUTS: "the two return other outputs",
    Cause.OUTPUT_DETACHED: "no gradient reaches the input: the output is detached from it",
    Cause.OUTPUT_NOT_FINITE: "the output contains NaN or infinity",
    Cause.OUTPUT_RECTIFIED: "the layer is not linear in its input: no output is negative, as after a ReLU",
    Cause.OUTPUT_RESCALED: "the result is scaled by about {scale:.3g}; eq. 1 has no rescaling",
    Cause.PARAMETERS_NOT_FINITE: "the parameters become NaN or infinite",
    Cause.PARAMETERS_UNCHANGED: "a step does not change the parameters",
    Cause.PARTNERS_WITH_REPLACEMENT: (
        "several samples have the same partner, as if drawn with replacement; the paper permutes"
    ),
    Cause.PARTNER_DETACHED: "the partner is detached: eq. 2's term F⁻¹(b G) is missing",
    Cause.PARTNER_NOT_SCALED_BY_R: "r does not multiply the partner's term",
    Cause.PARTNER_SIGN: "the partner's term has the wrong sign",
    Cause.PERMUTATION_REUSED: "the permutation is reused between calls; the paper draws one at each call",
    Cause.PERMUTATION_SHARES_NUMBERS: (
        "the permutation and the coefficients use the same random numbers; the paper draws them independently"
    ),
    Cause.PERM_IGNORED: "perm is ignored",
    Cause.PERTURBATION_DETACHED: "the gradient passes through unchanged, as if the perturbation were detached",
    Cause.PERTURBATION_SIGN: "the perturbation has the wrong sign",
    Cause.POLAR_FAMILY: "a and b are r cos θ and r sin θ, which is the original MixFeat",
    Cause.PRECISION_LOST: "precision is lost: the result is rounded to float16 or bfloat16",
    Cause.REDUNDANT_BIAS_TRAINED: (
        "{port}'s cell learns two biases where {reference} has one, so their sum moves twice as fast"
    ),
    Cause.REPEATS_AFTER_MODE_SWITCH: "the draws restart after a mode switch, so every epoch repeats them",
    Cause.REPEATS_AFTER_OTHER_BATCH: "the draws restart when the batch size changes",
    Cause.RESEEDS: "the port reseeds its generator",
    Cause.KEY_REUSED: "two draws use one random key, and so get the same numbers; split the key",
    Cause.RESULTS_MISSING: "the results lack {keys}",
    Cause.RESULTS_NOT_FINITE: "the results contain NaN or infinity",
    Cause.RESULTS_UPCAST: (
        "the results are float64 but have only float32's precision; write float32 if the port computes in float32"
    ),
    Cause.RESULT_NOT_FINITE: "the result contains NaN or infinity for a finite input",
    Cause.RETURNS_INPUT: "the layer returns its input unchanged in training",
    Cause.R_AND_THETA_DEPENDENT: "r and θ are dependent; the paper draws them independently",
    Cause.R_BOUNDED: "r is bounded (clipped, truncated or not normal at all); the paper's is normal",
    Cause.R_CENTERED_ON_BATCH: "r is centred on its batch's mean; the paper draws each sample's independently",
    Cause.R_NOT_CENTERED: "r is not centred on 0",
    Cause.R_NOT_NORMAL: "r is not normal with mean 0",
    Cause.R_SIGN_DROPPED: "the sign of r is dropped",
    Cause.R_UNIFORM: "r is uniform; the paper draws it from a normal distribution",
    Cause.SCALED_AT_INFERENCE: "the output is scaled by {factor:.7g} at inference; eq. 3 is the identity",
    Cause.SCHEDULE_EARLY: "the schedule is one step ahead of the reference's",
    Cause.SCHEDULE_LATE: "the schedule is one step behind the reference's",
    Cause.SEVERAL_PARTNERS: (
        "a sample is mixed with several others; the paper gives it one partner for all its features"
    ),
    Cause.SHAPE_CHANGED: "the result's shape differs from the input's, as when draws broadcast along the wrong axis",
    Cause.SHUFFLE_BIASED: "the shuffle is biased or local; the paper's permutation is uniform",
    Cause.SIGMA_USED_AS_VARIANCE: "σ is about {measured:.3g}, not {sigma:g}: σ is used as the variance",
    Cause.SIGN_INSTEAD_OF_SINE: "sign(θ) is used instead of sin θ",
    Cause.SITE_COMMUTES: (
        "{cause} (either side of a convolution without bias gives the same function; --location chooses the side)"
    ),
    Cause.SITE_DRAWS_VARY_WITHIN_SAMPLE: (
        "a and b vary within a sample (drawn for each element or channel); the paper draws one r and one θ"
    ),
    Cause.SITE_MISPLACED: "the site is misplaced: it is {actual}; the reference has it {expected}",
    Cause.SITE_MISSING: "the site {location} is missing",
    Cause.SOME_SAMPLES_UNMIXED: "some samples are left unmixed; the paper mixes every sample",
    Cause.STATE_ROUNDED_TO_FLOAT32: "it differs only at float32's precision, as when state is rounded to float32",
    Cause.STRENGTH_IGNORED: "the port ignores its {option} argument",
    Cause.THETA_IN_DEGREES: "θ is read as degrees",
    Cause.THETA_NOT_UNIFORM: "θ is not uniform on the circle, or a and b do not share one r and one θ",
    Cause.THETA_RANGE_PARTIAL: "θ covers only part of the circle (about {fraction:.0%} of the directions occur)",
    Cause.TRIG_FUNCTION_REPLACED: "sign(θ), or no factor at all, is used instead of {function} θ",
    Cause.VALUES_CLAMPED: "the layer is not linear in its input: its output is clamped",
    Cause.VARIANCE_USED_AS_SIGMA: "σ is about {measured:.3g}, not {sigma:g}: σ² is used as the standard deviation",
    Cause.WRONG_ALPHA: "α is about {measured:.2g}, not {alpha:g}",
    Cause.WRONG_HYPERPARAMETER: "its {name} is {actual:g}, not {expected:g}",
    Cause.WRONG_INFERENCE_GRADIENT: "the gradient is cut off or mixed at inference",
    Cause.WRONG_INFERENCE_SCALE: (
        "the output is scaled by {factor:.7g} at inference; eq. 9 scales by 1 + E r' = {scale:.7g}"
    ),
    Cause.WRONG_NOISE_MEAN: "the noise has mean {mean:.2g}; u has mean 1",
    Cause.WRONG_RESULT_LAYOUT: "the results have the wrong layout",
    Cause.WRONG_RESULT_SHAPE: (
        "a result has the wrong shape: arrays are row-major, with the batch and then the channels first"
    ),
    Cause.WRONG_SIGMA: "σ is about {measured:.3g}, not {sigma:g}",
    Cause.ZERO_FEATURE_CHANGED: (
        "a feature that is 0 in every sample does not stay 0: noise is added, or features are permuted"
    ),
    Cause.ZERO_SUM: (
        "a = -b, as in mixup and the one-dimensional variants; in this method the angle of (a, b) is uniform"
    ),
    Note.BOUND_PARAMETER: "If training cannot take a parameter there, bound it alike in both models.",
    Note.CALLED_OVERRIDING_DEFAULT: (
        "Called as {framework}, with {name}={value:g} in place of its own default, {default:g}."
    ),
    Note.CALLED_WITHOUT_STRENGTH: (
        "Called as {framework}. It takes no {option}, so {value:g} is expected of it; --{option} changes that."
    ),
    Note.CALLED_WITH_ARGUMENT: "Called as {framework}, with {name}={value:g}.",
    Note.CALLED_WITH_DRAWS: "Called as {framework}, with given draws.",
    Note.CALLED_WITH_SIGMA: "Called as {framework}, with σ = {sigma:g}.",
    Note.CLIPPING_EPS_OMITTED: (
        "clip_grad_norm_ was compared without the 1e-6 that it adds to the norm, which changes a clipped gradient "
        "by a relative {relative_error:.1g} at most."
    ),
    Note.FLOAT32_CONSTANTS: "Some constants or operations are float32, so the tolerances are those of float32.",
    Note.FLOAT32_STATE: " Some of its state is float32, so the tolerance is float32's.",
    Note.INITIALIZERS_DIFFER: (
        "The initial distributions of {count} of {total} parameters differ: {summaries:; }. If both models are "
        "untrained, their initialisers differ."
    ),
    Note.INITIALIZER_SUMMARY: (
        "{name} has mean {actual_mean:.2g} and std {actual_std:.2g}, against the reference's {expected_mean:.2g} and "
        "{expected_std:.2g}"
    ),
    Note.INSTANCES_SHARE_DRAWS: "Two new instances drew the same numbers: in a network, seed each one differently.",
    Note.LEARNING_RATES: "lr={rates} in turn",
    Note.NO_SETTINGS_PASSED: "none of them",
    Note.ONLY_OTHER_SIZES_DIFFER: (
        "The models agree on samples of shape {shape}. If no other size can occur, give a batch with --inputs."
    ),
    Note.OPTIMIZER_CONVENTION: (
        "Called as {framework}, in {dtype}.{remark} Settings: {settings}. It was given {passed}."
    ),
    Note.REPLAY_IN_PYTHON: "call verify_{command} again with the same arguments",
    Note.SETTING: "{name}={value:g}",
    Note.UNKNOWN_ACTIVATIONS: (
        "In the results of {name}, {count} names are of no recorded activation, such as {example}. They were ignored."
    ),
    Note.WRITE_ACTIVATIONS: (
        "To locate a difference exactly, add each layer's input and output to the results of {name}, under the names "
        "in activations/{name}.safetensors, such as {example}."
    ),
    Note.USE_INPUTS_OPTION: "If no such input can occur, give your own with --inputs.",
}
