"""JAX's primitives that have no rule, and why. Those that do reach a plan are listed in `plan.fallbacks`."""

_BY_REASON = {
    "it names a mesh axis, which a single-device function does not have": """
        all_gather all_gather_done all_gather_invariant all_gather_reduced all_gather_reduced_start
        all_gather_start all_to_all all_to_all_done all_to_all_start axis_index pbroadcast pbroadcast_done
        pbroadcast_dynamic pbroadcast_start pmax pmax_scatter pmin pmin_scatter ppermute ppermute_done
        ppermute_start precv preduced psend psum psum_done psum_invariant psum_invariant_start psum_start
        pvary pxor ragged_all_to_all reduce_scatter reduce_scatter_done reduce_scatter_start
        reduced_vary_cast reduced_vary_cast_p unreduced_pmax unreduced_pmin unreduced_psum
        unreduced_psum_start unreduced_reduce_scatter unreduced_reduce_scatter_start vary_unreduced_cast
        vary_unreduced_cast_p core_map global_array_to_host_local_array host_local_array_to_global_array
    """,
    "it works on a reference or a token, which tracing refuses": """
        accum_grad_in_ref addupdate after_all box_get box_set create_linear create_token empty_ref free_ref
        freeze get log_extend log_read new_box new_log new_ref pin run_state swap unpin
    """,
    "JAX uses it only while it transforms or lowers a function": """
        broadcast_to call_hi_primitive_linearized check custom_jvp_call_jaxpr custom_lin dim_as_value
        dimension_size dynamic_update_slice_async_done dynamic_update_slice_async_start from_edtype
        iota_2x32_shape shape_assertion tie to_edtype unreachable zeros_like
    """,
    "it calls compiled code, and only its author knows how that splits": """
        call_exported cudnn_fusion ffi_call pallas_call
    """,
    "it runs only on an accelerator, where no rule for it has been checked": """
        dot_general_ext dot_product_attention_bwd dot_product_attention_bwd_wrapper
        dot_product_attention_fp8_bwd dot_product_attention_fp8_bwd_wrapper dot_product_attention_fp8_fwd
        dot_product_attention_fp8_fwd_wrapper dot_product_attention_fwd dot_product_attention_fwd_wrapper
        scaled_matmul scaled_matmul_wrapper
    """,
}

WHY_NO_RULE = {name: reason for reason, names in _BY_REASON.items() for name in names.split()}
