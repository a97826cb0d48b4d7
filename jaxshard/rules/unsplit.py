"""Why an operation of JAX may stay whole. A plan shows the reason beside each of its `fallbacks`."""

_BY_REASON = {
    "it calls compiled code, and only its author knows how that splits": """
        call_exported cudnn_fusion ffi_call
    """,
    "no axis of its grid could be shown to split": "pallas_call mpmd_map",
    "its dropout, its score_mod, or its mask with pages or packing ties it to the whole call": """
        dot_product_attention_fwd_wrapper dot_product_attention_bwd_wrapper
    """,
    "it runs only on an accelerator, where no rule for it has been checked": """
        dot_general_ext scaled_matmul scaled_matmul_wrapper
    """,
}

WHY_NO_RULE = {name: reason for reason, names in _BY_REASON.items() for name in names.split()}
