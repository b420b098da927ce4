"""The operations whose own kernels give the same bits everywhere."""

# They only move, choose or compare numbers. Where several are equal, each device takes the same one.
_MOVING = """
    _assert_async _assert_scalar _assert_tensor_metadata _chunk_cat _conj _conj_physical _cummax_helper _cummin_helper
    _efficientzerotensor _fw_primal _has_same_storage_numel _is_all_true _is_any_true _lazy_clone _linalg_check_errors
    _local_scalar_dense _make_dual _neg_view _new_zeros_with_same_feature_meta _pack_padded_sequence _pin_memory
    _reshape_alias _reshape_copy _resize_output _stack _to_copy _unique _unique2 _unsafe_index _unsafe_view
    adaptive_max_pool2d adaptive_max_pool3d alias all any argmax argmin as_strided as_strided_scatter block_diag
    bucketize cat channel_shuffle clone conj_physical constant_pad_nd copy count_nonzero cummax cummin dense_dim
    detach diag_embed diagonal diagonal_backward diagonal_scatter embedding empty empty_like empty_permuted
    empty_strided eq equal expand eye fill flip from_file full full_like gather ge gt hardshrink hardshrink_backward
    hardtanh_backward heaviside im2col index index_copy index_fill index_select is_pinned is_same_size is_set_to isin
    isinf isnan isneginf isposinf le lift lift_fresh logical_and logical_not logical_or logical_xor lt masked_fill
    masked_scatter masked_scatter_backward masked_select max_pool2d_with_indices max_pool3d_with_indices max_unpool2d
    max_unpool3d nan_to_num narrow native_channel_shuffle ne new_empty new_empty_strided new_full new_ones new_zeros
    nonzero nonzero_static ones ones_like permute pixel_shuffle pixel_unshuffle record_stream reflection_pad1d
    reflection_pad2d reflection_pad3d repeat repeat_interleave replication_pad1d replication_pad2d replication_pad3d
    resize resize_as roll rot90 scalar_tensor searchsorted select select_backward select_scatter set signbit slice
    slice_backward slice_inverse slice_scatter softshrink_backward sparse_dim split split_with_sizes squeeze stack t
    take threshold threshold_backward transpose tril triu unbind unfold unique_consecutive unique_dim
    unique_dim_consecutive unsafe_split unsafe_split_with_sizes unsqueeze view where zero zeros zeros_like
"""
# They take whole numbers alone.
_WHOLE = """
    __ilshift__ __irshift__ __lshift__ __rshift__ bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor gcd lcm tril_indices triu_indices
"""
# Steps that IEEE 754 fixes, and that no compiler may fuse.
_ONE_STEP = """
    _foreach_copy _foreach_mul _foreach_neg _foreach_zero _prelu_kernel _prelu_kernel_backward ceil copysign floor
    fmod frac frexp leaky_relu leaky_relu_backward mul neg nextafter reciprocal remainder round sgn sign trunc
"""
# They only call other operations, in the same way on every device.
_COMPOSED = """
    _has_compatible_shallow_copy_type
    _euclidean_dist _trilinear _unsafe_index_put affine_grid_generator allclose bartlett_window blackman_window celu
    deg2rad dist hamming_window hann_window index_put mv normal_functional rad2deg rand rand_like randint randint_like
    randn randn_like soft_margin_loss soft_margin_loss_backward
"""
# They look only at shapes and settings.
_ASKING = " _use_cudnn_ctc_loss _use_miopen_ctc_loss"
PLAIN = frozenset((_MOVING + _WHOLE + _ONE_STEP + _COMPOSED + _ASKING).split())
# Other devices need the kernel in the table.
PLAIN_ON_CPUS = frozenset({"aten::div"})

# They carry tensors between ranks, or do not compute.
PLAIN_NAMESPACES = frozenset({"c10d", "_c10d_functional", "_c10d_functional_autograd", "fsdp", "profiler"})
