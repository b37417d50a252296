"""The MTP layer in plain NumPy, a row at a time and with keys and values expanded. It shares no code with the model."""

import json

import numpy as np
from scipy.special import expit, softmax

from tests.support.checkpoints import read_dequantized


class DraftReference:
    def __init__(self, folder):
        config = json.loads((folder / "config.json").read_text())
        self.config = config.get("text_config", config)
        prefix = f"model.layers.{self.config['num_hidden_layers']}."
        self.weights = {
            name.replace("language_model.", "").removeprefix(prefix).removesuffix(".weight"): tensor.astype(float)
            for name, tensor in read_dequantized(folder).items()
        }

    def drafts(self, hidden, following, count):
        """Greedy drafts and their logits, after rows with these hidden states and these next tokens."""
        self.keys, self.values, self.index_keys, self.pool_gates = [], [], [], []
        for position, (state, token_id) in enumerate(zip(hidden, following, strict=True)):
            output, chosen = self._layer(state, token_id, position)
        logits = [self.weights["lm_head"] @ output]
        for position in range(len(hidden), len(hidden) + count - 1):
            reused = chosen if self.config["index_share_for_mtp_iteration"] else None
            output, _ = self._layer(output, logits[-1].argmax(), position, reused)
            logits.append(self.weights["lm_head"] @ output)
        return np.array(logits)

    def _layer(self, hidden, token_id, position, chosen=None):
        embedded = self.weights["model.embed_tokens"][token_id]
        u = self.weights["eh_proj"] @ np.concatenate([self._norm("enorm", embedded), self._norm("hnorm", hidden)])
        attended, chosen = self._attention(self._norm("input_layernorm", u), position, chosen)
        u = u + attended
        return self._norm("shared_head.norm", u + self._moe(self._norm("post_attention_layernorm", u))), chosen

    def _attention(self, x, position, chosen):
        config, w = self.config, lambda name: self.weights[f"self_attn.{name}"]
        heads, nope, rank = config["num_attention_heads"], config["qk_nope_head_dim"], config["kv_lora_rank"]
        compressed, latent = self._norm("self_attn.q_a_layernorm", w("q_a_proj") @ x), w("kv_a_proj_with_mqa") @ x
        query = (w("q_b_proj") @ compressed).reshape(heads, -1)
        query[:, nope:] = self._rope(query[:, nope:], position)
        expanded = (w("kv_b_proj") @ self._norm("self_attn.kv_a_layernorm", latent[:rank])).reshape(heads, -1)
        self.keys.append(np.hstack([expanded[:, :nope], np.tile(self._rope(latent[rank:], position), (heads, 1))]))
        self.values.append(expanded[:, nope:])

        key = w("indexer.wk") @ x
        key = (key - key.mean()) / np.sqrt(key.var() + 1e-6) * w("indexer.k_norm") + w("indexer.k_norm.bias")
        self.index_keys.append(self._rope(key, position))
        if "index_kpool" in config:
            self.pool_gates.append(w("indexer.index_kpool_compress_gate") @ x)
        if chosen is None:
            index_query = self._rope((w("indexer.wq_b") @ compressed).reshape(config["index_n_heads"], -1), position)
            chosen = self._select(index_query, w("indexer.weights_proj") @ x)
        attention = softmax(np.einsum("hd,khd->hk", query, np.array(self.keys)[chosen]) / query.shape[1] ** 0.5, axis=1)
        return w("o_proj") @ np.einsum("hk,khv->hv", attention, np.array(self.values)[chosen]).ravel(), chosen

    def _select(self, query, head_weights):
        """The positions in the best complete pools, then those after the last one. Only Flash pools its keys."""
        keys, size = np.array(self.index_keys), self.config.get("index_kpool", 1)
        complete = len(keys) // size * size
        pools, tail = np.arange(complete).reshape(-1, size), np.arange(complete, len(keys))
        if self.pool_gates:
            gates = np.array(self.pool_gates)[pools] + self.weights["self_attn.indexer.index_kpool_compress_ape"]
            keys = (softmax(gates, axis=1) * keys[pools]).sum(axis=1)
        scores = head_weights @ np.maximum(query @ keys.T, 0)
        best = np.argsort(-scores, kind="stable")[: self.config["index_topk"] // size]
        return np.concatenate([pools[best].ravel(), tail])

    def _moe(self, x):
        limit = self.config.get("swiglu_limit", np.inf)

        def expert(name):
            gate, up, down = (self.weights[f"mlp.{name}.{part}_proj"] for part in ("gate", "up", "down"))
            gated = np.minimum(gate @ x, limit)
            return down @ (gated * expit(gated) * np.clip(up @ x, -limit, limit))

        scores = expit(self.weights["mlp.gate"] @ x)
        best = np.argsort(-scores - self.weights["mlp.gate.e_score_correction_bias"])[
            : self.config["num_experts_per_tok"]
        ]
        routed = sum(scores[number] * expert(f"experts.{number}") for number in best) / scores[best].sum()
        return self.config["routed_scaling_factor"] * routed + expert("shared_experts")

    def _norm(self, name, x):
        return self.weights[name] * x / np.sqrt(np.mean(x * x) + self.config["rms_norm_eps"])

    def _rope(self, x, position):
        width, x = self.config["qk_rope_head_dim"], x.copy()
        if not width:
            return x
        angles = position * self.config["rope_parameters"]["rope_theta"] ** (-np.arange(0, width, 2) / width)
        turned = (x[..., 0:width:2] + 1j * x[..., 1:width:2]) * np.exp(1j * angles)
        x[..., 0:width:2], x[..., 1:width:2] = turned.real, turned.imag
        return x
