activation: topk
feature_input_hook: hook_resid_mid
feature_output_hook: hook_mlp_out
k: 8
model_kind: transcoder_set
