"""Conversations to prompts, and text to tokens and back, with the checkpoint's own template and tokenizer."""

from glmjax.chat.prompts import Prompter
from glmjax.chat.template import ChatTemplate
from glmjax.chat.tokenizer import TextStream, Tokenizer

__all__ = ["ChatTemplate", "Prompter", "TextStream", "Tokenizer"]
