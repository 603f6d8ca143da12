"""transformers: its trainers take rows that are tokenized already, and leave the loss to the model."""

from trainguard.hf.frameworks.profile import Loss, Profile, TrainerKind

PLAIN = TrainerKind(loss=Loss.OF_MODEL)

PROFILE = Profile("transformers", r"transformers\.", {"Trainer": PLAIN, "Seq2SeqTrainer": PLAIN})
