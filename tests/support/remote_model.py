"""A checkpoint's own code, as transformers loads it: a small model with MiniCPM-V 2.6's tensors and its `chat`.

It takes square pictures, one view each. Tests copy this file into the checkpoint's folder.
"""

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel, Qwen2Config, Qwen2ForCausalLM, SiglipVisionConfig
from transformers.models.siglip.modeling_siglip import SiglipEncoder, SiglipVisionEmbeddings

PATCH, GRID, QUERIES = 14, 4, 8


class Config(Qwen2Config):
    model_type = "minicpmv"


class Tower(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embeddings, self.encoder = SiglipVisionEmbeddings(config), SiglipEncoder(config)
        self.post_layernorm = nn.LayerNorm(config.hidden_size, 1e-6)

    def forward(self, strips, tgt_sizes):
        patches = self.embeddings.patch_embedding(strips).flatten(2).mT + self.embeddings.position_embedding.weight
        return self.post_layernorm(self.encoder(patches).last_hidden_state)


class Resampler(nn.Module):
    def __init__(self, narrow, wide):
        super().__init__()
        self.query, self.proj = nn.Parameter(torch.zeros(QUERIES, wide)), nn.Parameter(torch.zeros(wide, wide))
        self.kv_proj, self.attn = nn.Linear(narrow, wide, bias=False), nn.MultiheadAttention(wide, wide // 128)
        self.ln_q, self.ln_kv, self.ln_post = (nn.LayerNorm(wide, 1e-6) for _ in range(3))

    def forward(self, patches):
        x, quarter = self.ln_kv(self.kv_proj(patches)), len(self.proj) // 4
        row, column = np.divmod(np.arange(GRID**2)[:, None], GRID) * 10_000.0 ** -(np.arange(quarter) / quarter)
        places = torch.from_numpy(np.hstack([np.sin(column), np.cos(column), np.sin(row), np.cos(row)])).to(x)
        return self.ln_post(self.attn(self.ln_q(self.query), x + places, x)[0]) @ self.proj


class Model(PreTrainedModel):
    config_class = Config
    _supports_sdpa = True

    def __init__(self, config):
        super().__init__(config)
        vision = SiglipVisionConfig(**config.vision_config, attn_implementation="sdpa")
        self.llm, self.vpm = Qwen2ForCausalLM(config), Tower(vision)
        self.resampler = Resampler(vision.hidden_size, config.hidden_size)
        self.post_init()

    def chat(self, image, messages, tokenizer, sampling, max_inp_length, system_prompt, max_slice_nums=None):
        strips, turns = [], []
        for message in messages:
            words = []
            for part in message["content"]:
                if not isinstance(part, str):
                    square = torch.tensor(np.array(part.resize((GRID * PATCH,) * 2))).permute(2, 0, 1) / 127.5 - 1
                    part = f"<image_id>{len(strips)}</image_id><image>{'<unk>' * QUERIES}</image>"
                    strips.append(torch.cat(square.chunk(GRID, dim=1), dim=2))
                words.append(part)
            turns.append({"role": message["role"], "content": "\n".join(words)})
        text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        ids = tokenizer(text, return_tensors="pt").input_ids.to(self.llm.device)
        rows = self.llm.get_input_embeddings()(ids)
        if strips:
            views = self.vpm(torch.stack(strips).to(ids.device), tgt_sizes=torch.tensor([[GRID, GRID]] * len(strips)))
            seen = torch.cat([self.resampler(view) for view in views])
            rows[ids == tokenizer.convert_tokens_to_ids("<unk>")] = seen.to(rows.dtype)
        return self.llm.generate(inputs_embeds=rows, num_beams=3, repetition_penalty=1.2)
