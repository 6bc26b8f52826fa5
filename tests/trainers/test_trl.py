"""TRL's own parts. `scripts/test-trainers` runs these."""

import types

import datasets
import transformers
from contract.adapters.trl import tokenizer
from PIL import Image
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

from evenbatch.integrations.trl import EvenBatchSFTTrainer


def test_a_scan_of_images_is_kept_under_their_files_and_the_processor(tmp_path):
    def name_under(edge, change=lambda dataset: dataset):
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": edge}, crop_size=edge)
        processor = transformers.LlavaProcessor(images, tokenizer(), patch_size=4)
        collator = DataCollatorForVisionLanguageModeling(processor)
        dataset = datasets.Dataset.from_dict({"text": ["<image>"], "images": [[str(path)]]})
        dataset = dataset.cast_column("images", datasets.List(datasets.Image()))
        trainer = types.SimpleNamespace(data_collator=collator)
        return EvenBatchSFTTrainer._cache_name_for(trainer, change(dataset))

    Image.new("RGB", (8, 8)).save(path := tmp_path / "a.png")
    assert isinstance(name := name_under(8), str) and name == name_under(8) != name_under(16)
    assert name_under(8, lambda dataset: dataset.with_transform(dict)) is True
    Image.new("RGB", (9, 9)).save(path)
    assert name_under(8) != name
