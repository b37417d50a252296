# NVIDIA Hopper (H100, H200). Chosen from sweeps on an H200, at one GPU's share of GLM-5.3 and Flash under TP8.
format_version: 1
operations:
  rms_norm:
    - {up_to: {width: 2048}, num_warps: 4}
    - {up_to: {tokens: 1}, num_warps: 8}
    - {up_to: {tokens: 64}, num_warps: 16}
    - {num_warps: 4}
  linear:
    - {up_to: {tokens: 1, outputs: 288}, block_m: 1, block_n: 1, splits: 1, num_warps: 16, num_stages: 1}
    - {up_to: {tokens: 1, outputs: 4096}, block_m: 1, block_n: 4, splits: 1, num_warps: 8, num_stages: 1}
    - {up_to: {tokens: 1}, block_m: 1, block_n: 4, splits: 1, num_warps: 4, num_stages: 1}
    - {up_to: {tokens: 64, outputs: 288}, block_m: 16, block_n: 64, splits: 8, num_warps: 4, num_stages: 6}
    - {up_to: {tokens: 512, outputs: 288}, block_m: 64, block_n: 64, splits: 4, num_warps: 4, num_stages: 4}
    - {up_to: {tokens: 16, inputs: 3072}, block_m: 16, block_n: 64, splits: 1, num_warps: 4, num_stages: 6}
    - {up_to: {tokens: 16, outputs: 4096, block_scales: 0}, block_m: 16, block_n: 32, splits: 1, num_warps: 4, num_stages: 12}
    - {up_to: {tokens: 16, outputs: 4096}, block_m: 16, block_n: 64, splits: 6, num_warps: 4, num_stages: 4}
    - {up_to: {tokens: 16}, block_m: 16, block_n: 64, splits: 1, num_warps: 4, num_stages: 6}
    - {up_to: {tokens: 256, inputs: 3072}, block_m: 64, block_n: 64, splits: 1, num_warps: 4, num_stages: 6}
    - {up_to: {tokens: 64, outputs: 4096, block_scales: 0}, block_m: 64, block_n: 32, splits: 1, num_warps: 4, num_stages: 8}
    - {up_to: {tokens: 128, outputs: 4096}, block_m: 64, block_n: 64, splits: 3, num_warps: 4, num_stages: 6}
    - {up_to: {tokens: 256}, block_m: 64, block_n: 64, splits: 1, num_warps: 4, num_stages: 6}
    - {up_to: {outputs: 1024}, block_m: 64, block_n: 128, splits: 1, num_warps: 4, num_stages: 4}
    - {up_to: {block_scales: 0, inputs: 256}, block_m: 64, block_n: 128, splits: 1, num_warps: 4, num_stages: 2}
    - {up_to: {block_scales: 0, inputs: 2048}, block_m: 128, block_n: 256, splits: 1, num_warps: 8, num_stages: 3}
    - {up_to: {block_scales: 0}, block_m: 256, block_n: 128, splits: 1, num_warps: 8, num_stages: 4}
    - {up_to: {tokens: 512}, block_m: 64, block_n: 128, splits: 1, num_warps: 4, num_stages: 4}
    - {block_m: 128, block_n: 128, halves: 1, splits: 1, num_warps: 4, num_stages: 3}
  norm_linear:
    - {up_to: {outputs: 288}, block_n: 2, run: 1, num_warps: 16}
    - {up_to: {inputs: 2048}, block_n: 8, run: 1, num_warps: 4}
    - {up_to: {outputs: 2624, weight_bits: 8}, block_n: 8, run: 1, num_warps: 8, maxnreg: 128}
    - {up_to: {weight_bits: 8}, block_n: 4, run: 3, num_warps: 8, maxnreg: 128}
    - {block_n: 4, run: 1, num_warps: 8, maxnreg: 128}  # untuned
  swiglu:
    - {up_to: {tokens: 1, weight_bits: 4}, block_m: 1, block_n: 2, splits: 1, num_warps: 4, num_stages: 1}  # untuned
    - {up_to: {tokens: 1}, block_m: 1, block_n: 2, splits: 1, num_warps: 8, num_stages: 1}
    - {up_to: {tokens: 16, outputs: 512}, block_m: 16, block_n: 64, splits: 16, num_warps: 4, num_stages: 4}
    - {up_to: {tokens: 16}, block_m: 16, block_n: 64, splits: 6, num_warps: 4, num_stages: 4}
    - {up_to: {tokens: 256, outputs: 512}, block_m: 64, block_n: 64, splits: 12, num_warps: 4, num_stages: 4}
    - {up_to: {tokens: 256}, block_m: 64, block_n: 64, splits: 4, num_warps: 4, num_stages: 4}
    - {block_m: 128, block_n: 128, splits: 1, num_warps: 8, num_stages: 4}
  route:
    - {up_to: {tokens: 1}, num_warps: 2}
    - {num_warps: 1}
  group_by_expert:
    - {up_to: {tokens: 16, weight_bits: 4}, block_m: 8, scan: 256, num_warps: 1}
    - {up_to: {tokens: 128, weight_bits: 4}, block_m: 8, scan: 1024, num_warps: 4}
    - {up_to: {tokens: 1}, block_m: 1}
    - {up_to: {tokens: 16}, block_m: 16, scan: 256, num_warps: 1}
    - {up_to: {tokens: 256}, block_m: 16, scan: 1024, num_warps: 4}
    - {up_to: {tokens: 2048}, block_m: 64, scan: 4096, num_warps: 8}
    - {block_m: 128, scan: 4096, num_warps: 8}
  expert_swiglu:
    - {up_to: {tokens: 2, weight_bits: 4}, block_n: 64, block_k: 256, splits: 6, num_warps: 4, num_stages: 3}
    - {up_to: {tokens: 4, weight_bits: 4}, block_n: 64, block_k: 256, splits: 3, num_warps: 4, num_stages: 3}
    - {up_to: {tokens: 16, weight_bits: 4}, block_n: 64, block_k: 256, splits: 2, num_warps: 4, num_stages: 3}
    - {up_to: {tokens: 256, weight_bits: 4}, block_n: 64, block_k: 256, splits: 1, num_warps: 4, num_stages: 3}
    - {up_to: {weight_bits: 4}, block_n: 128, splits: 1, num_warps: 8, num_stages: 3}
    - {up_to: {tokens: 1}, block_n: 2, splits: 1, num_warps: 8, num_stages: 1}
    - {up_to: {tokens: 2}, block_n: 64, splits: 4, num_warps: 4, num_stages: 4}
    - {up_to: {tokens: 8}, block_n: 64, splits: 1, num_warps: 4, num_stages: 6}
    - {up_to: {tokens: 16}, block_n: 64, splits: 1, num_warps: 4, num_stages: 3}
    - {up_to: {tokens: 32}, block_n: 64, splits: 1, num_warps: 4, num_stages: 4}
    - {up_to: {tokens: 64}, block_n: 128, splits: 1, num_warps: 4, num_stages: 3}
    - {up_to: {tokens: 256}, block_n: 64, splits: 1, num_warps: 4, num_stages: 3}
    - {block_n: 128, splits: 1, num_warps: 8, num_stages: 4}
  expert_down:
    - {up_to: {tokens: 4, weight_bits: 4}, block_n: 64, block_k: 256, run: 4, num_warps: 4, num_stages: 3}
    - {up_to: {tokens: 256, weight_bits: 4}, block_n: 64, block_k: 256, run: 8, num_warps: 4, num_stages: 3}
    - {up_to: {weight_bits: 4}, block_n: 64, block_k: 256, run: 24, num_warps: 4, num_stages: 3}
    - {up_to: {tokens: 4}, block_n: 64, run: 8, num_warps: 4, num_stages: 3}
    - {up_to: {tokens: 16}, block_n: 64, run: 4, num_warps: 4, num_stages: 3}
    - {up_to: {tokens: 256}, block_n: 128, run: 4, num_warps: 4, num_stages: 3}
    - {up_to: {tokens: 2048}, block_n: 64, run: 24, num_warps: 4, num_stages: 3}
    - {block_n: 64, run: 24, num_warps: 8, num_stages: 3}
  down_and_sum:
    - {up_to: {inputs: 256}, block_n: 8, num_warps: 2}
    - {block_n: 4, num_warps: 4}  # untuned
  weighted_sum:
    - {up_to: {tokens: 1}, block_n: 128, num_warps: 4}
    - {up_to: {tokens: 16}, block_n: 256, num_warps: 4}
    - {block_n: 1024, num_warps: 4}
  prepare_index:
    - {num_warps: 4}
  mqa_logits:
    - {up_to: {per_sequence: 2}, rows: 2, programs: 1056, num_warps: 4, num_stages: 3}
    - {up_to: {per_sequence: 8}, rows: 8, programs: 792, num_warps: 4, num_stages: 5}
    - {rows: 4, programs: 2048, num_warps: 4, num_stages: 5, maxnreg: 128}
  top_k:
    - {up_to: {k: 256}, splits: 4, num_warps: 1}
    - {up_to: {tokens: 64}, splits: 4, num_warps: 8}
    - {up_to: {tokens: 256}, num_warps: 8}
    - {up_to: {k: 1024}, num_warps: 4}
    - {num_warps: 8, maxnreg: 128}
  prepare_mla:
    - {up_to: {tokens: 2}, block_m: 1, block_n: 32, key_rows: 1, num_warps: 2}
    - {up_to: {tokens: 128}, block_m: 16, block_n: 32, key_rows: 2, num_warps: 4}
    - {block_m: 64, block_n: 128, key_rows: 8, num_warps: 4}
  sparse_mla:
    - {up_to: {tokens: 1, item_bytes: 1}, block_h: 16, block_n: 16, splits: 128, num_warps: 4, num_stages: 1}
    - {up_to: {tokens: 4, item_bytes: 1}, block_h: 16, block_n: 32, splits: 64, num_warps: 4, num_stages: 1}
    - {up_to: {tokens: 16, item_bytes: 1}, block_h: 16, block_n: 32, splits: 16, num_warps: 4, num_stages: 3}
    - {up_to: {tokens: 32, item_bytes: 1}, block_h: 16, block_n: 32, splits: 8, num_warps: 4, num_stages: 3}
    - {up_to: {tokens: 128, item_bytes: 1}, block_h: 16, block_n: 32, splits: 4, num_warps: 4, num_stages: 3}
    - {up_to: {heads: 8, item_bytes: 1}, block_h: 8, block_n: 32, block_k: 128, splits: 1, num_warps: 4, num_stages: 3}
    - {up_to: {item_bytes: 1}, block_h: 16, block_n: 32, splits: 1, num_warps: 4, num_stages: 3}
    - {up_to: {tokens: 1, heads: 8}, block_h: 8, block_n: 16, block_k: 64, splits: 128, num_warps: 4, num_stages: 3}
    - {up_to: {tokens: 1}, block_h: 16, block_n: 16, block_k: 64, splits: 128, num_warps: 4, num_stages: 3}
    - {up_to: {tokens: 4, heads: 8}, block_h: 8, block_n: 32, block_k: 64, splits: 64, num_warps: 4, num_stages: 3}
    - {up_to: {tokens: 4}, block_h: 16, block_n: 32, block_k: 64, splits: 64, num_warps: 4, num_stages: 3}
    - {up_to: {tokens: 16}, block_h: 16, block_n: 32, block_k: 64, splits: 16, num_warps: 4, num_stages: 5}
    - {up_to: {tokens: 32}, block_h: 16, block_n: 32, block_k: 64, splits: 8, num_warps: 4, num_stages: 5}
    - {up_to: {tokens: 128}, block_h: 16, block_n: 32, block_k: 64, splits: 4, num_warps: 4, num_stages: 5}
    - {up_to: {tokens: 256, heads: 8}, block_h: 8, block_n: 64, block_k: 64, splits: 1, num_warps: 4, num_stages: 2}
    - {up_to: {heads: 8}, block_h: 8, block_n: 32, block_k: 64, splits: 1, num_warps: 4, num_stages: 2}
    - {block_h: 16, block_n: 64, block_k: 64, splits: 1, num_warps: 4, num_stages: 3}
  merge_splits:
    - {up_to: {tokens: 4}, block_n: 32, num_warps: 4}
    - {block_n: 256, num_warps: 4}
  expand_values:
    - {up_to: {tokens: 2}, block_m: 1, block_n: 4, num_warps: 1, num_stages: 1}
    - {up_to: {tokens: 16}, block_m: 16, block_n: 16, num_warps: 4, num_stages: 4}
    - {up_to: {tokens: 128}, block_m: 64, block_n: 16, num_warps: 4, num_stages: 4}
    - {block_m: 64, block_n: 128, num_warps: 4, num_stages: 3}
  # The bounds for more than 8 heads are worked out from the two paths' times, and have not been swept.
  dense_prompts:
    - {up_to: {heads: 8}, from_tokens: 512, most_keys: 16384, keys_per_query: 6}
    - {from_tokens: 512, most_keys: 8192, keys_per_query: 6}
  expand_keys:
    - {block_m: 128, block_n: 128, num_warps: 8, num_stages: 3}
  dense_mla:
    - {block_m: 128, block_n: 64, num_warps: 8, num_stages: 2}

  # From here on, for GLM-5.3-Flash. The rules of kda_keep, kda_scan and kda_chain have not been swept.
  hyper_post:
    - {up_to: {tokens: 256}, block_m: 16, block_n: 128, splits: 32, num_warps: 4, num_stages: 1}
    - {block_m: 16, block_n: 64, splits: 16, num_warps: 4, num_stages: 1}
  hyper_pre:
    - {up_to: {tokens: 256}, block_m: 4, num_warps: 8}
    - {block_m: 32, num_warps: 4}
  kda_decode:
    - {up_to: {programs: 64}, block_v: 16, num_warps: 4}
    - {up_to: {programs: 256}, block_v: 32, num_warps: 4}
    - {block_v: 128, num_warps: 4}
  kda_keep:
    - {block_v: 32, num_warps: 4}
  kda_factor:
    - {num_warps: 8}
  kda_scan:
    - {up_to: {tokens: 2048}, segment: 8, block_v: 64, num_warps: 4, num_stages: 3}
    - {up_to: {heads: 8}, segment: 16, block_v: 64, num_warps: 4, num_stages: 3}
    - {segment: 32, block_v: 64, num_warps: 4, num_stages: 3}
  kda_chain:
    - {block_v: 16, num_warps: 8, num_stages: 2}
  gated_norm:
    - {up_to: {tokens: 256}, num_warps: 4}
    - {up_to: {width: 1024}, num_warps: 1}
    - {num_warps: 8}
  # The steps in which PTPC runs: in all of them a whole KDA block measured faster with it, at TP4 and at TP8.
  ptpc_input:
    - {from_tokens: 128, to_tokens: 16384}
  ptpc_output:
    - {from_tokens: 256, to_tokens: 16384}
  filtered_argmax:
    - {block_n: 8192, num_warps: 32}
  codec:
    - {block_m: 2, num_warps: 4}  # untuned
  # Smaller steps run the shared expert on its own, under `--fuse-shared-expert auto`.
  fuse_shared_expert:
    - {from_tokens: 1}
