"""Faults that Strop guards against, each with an edit that puts it back and the test that notices.

docs/guarantees.md says how to run them. Edits stay out of kernels/cpu, which would compile anew.
"""

from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]


class Guard(NamedTuple):
    fault: str
    file: str  # under src/strop
    old: str  # occurs once in that file
    new: str
    test: str  # under tests


GUARDS = [
    # Data and templates
    Guard(
        "a chat prompt gets a second BOS",
        "data/renderer.py",
        "self.pieces.encode([self.template.prompt(prepared, **variables)])[0].tolist()",
        "self.tokenizer.encode(self.template.prompt(prepared, **variables))",
        "data/test_encoding.py::test_training_and_rollout_share_prompt_ids_with_one_bos",
    ),
    Guard(
        "rendered text gets a second BOS",
        "data/renderer.py",
        "add_special_tokens=not has_bos",
        "add_special_tokens=True",
        "engine/test_sampling.py::test_rendered_text_does_not_get_a_second_bos",
    ),
    Guard(
        "the terminator is masked as padding",
        "data/encoder.py",
        "Span(start, end, has_loss",
        "Span(start, end - (ids[end - 1] == self.renderer.tokenizer.pad_token_id), has_loss",
        "data/test_encoding.py::"
        "test_a_template_without_an_end_of_turn_token_still_teaches_stopping",
    ),
    Guard(
        "an unlearnt end of turn stays frozen",
        "model/vocabulary.py",
        "if is_suspect and not _ends_answers(network, renderer, end):",
        "if False:",
        "model/test_vocabulary.py::test_a_base_model_learns_to_stop[mistral]",
    ),
    Guard(
        "an added token stays frozen",
        "model/vocabulary.py",
        "return sorted(unlearnt)",
        "return []",
        "model/test_vocabulary.py::test_added_tokens_are_learnt_and_load_elsewhere[mistral-lora]",
    ),
    Guard(
        "earlier turns keep their reasoning",
        "data/encoder.py",
        "self._closed(turn, prompt, whole)",
        "self._closed(turn, prompt := done + prompt[(at := self._after_earlier_turns(done, "
        "prompt) if done else 0) :], done + whole[at:])",
        "data/test_encoding.py::test_a_template_that_rewrites_earlier_turns",
    ),
    Guard(
        "text that the template drops is lost",
        "data/templates/template.py",
        " and not _left_out(message, whole[len(prompt) :]):",
        ":",
        "data/test_encoding.py::test_text_that_a_template_drops_is_still_trained",
    ),
    Guard(
        "a reasoning field is lost",
        "data/templates/habits.py",
        'return message | {"content": _with_thought(thought, content)}',
        "return message",
        "data/test_real_templates.py::"
        "test_every_template_trains_every_field_after_its_serving_prompt[qwen2_5]",
    ),
    Guard(
        "a tool call is lost",
        "data/layouts/messages.py",
        'message["tool_calls"] = _calls(calls, what)',
        'message["content"] += "."',
        "data/test_real_templates.py::"
        "test_every_template_trains_every_field_after_its_serving_prompt[qwen2_5]",
    ),
    Guard(
        "the mask starts one token late",
        "data/encoder.py",
        "start, spans = len(prompt), []",
        "start, spans = len(prompt) + 1, []",
        "training/test_sft.py::test_the_loss_equals_a_worked_example",
    ),
    Guard(
        "a row without labels is kept",
        "data/examples.py",
        "if draft.trains_an_answer or not drafts[-1].spans]",
        "]",
        "data/test_length.py::test_a_row_that_truncation_leaves_without_an_answer",
    ),
    Guard(
        "a run goes on with no rows left",
        "data/preparation.py",
        "if not len(train) or (",
        "if (",
        "data/test_length.py::test_long_rows_are_dropped_and_reported",
    ),
    Guard(
        "tools as JSON text are dropped",
        "data/layouts/messages.py",
        "as_json(written, \"'tools'\")",
        "None if isinstance(written, str) else written",
        "data/test_layouts.py::test_tool_use_in_every_layout",
    ),
    Guard(
        "arguments as JSON text are dropped",
        "data/layouts/messages.py",
        "arguments = as_json(given,",
        "arguments = as_json({} if isinstance(given, str) else given,",
        "data/test_layouts.py::test_tool_use_in_every_layout[row5]",
    ),
    Guard(
        "a table adds other rows' keys",
        "data/layouts/fields.py",
        "if isinstance(cells, TableRow):",
        "if False:",
        "data/test_reading.py::test_a_row_of_a_table_means_what_it_does_alone",
    ),
    Guard(
        "other rows decide a column's type",
        "data/reading/files.py",
        'read_json(file, name, is_lines=kind != ".json")',
        '(Row(name, cells) for cells in __import__("pyarrow").array([row.cells for row in '
        "read_json(file, name, True)]).to_pylist())",
        "data/test_reading.py::test_other_rows_never_change_a_rows_types",
    ),
    Guard(
        "a cell is retyped as a number",
        "data/reading/csv_rows.py",
        "TextRow((name, cell) for",
        "TextRow((name, int(cell) if cell.isdigit() else cell) for",
        "data/test_reading.py::test_cells_stay_as_typed",
    ),
    Guard(
        "a blank cell is trained as None",
        "data/layouts/fields.py",
        "{k: cells[v] for k, v in self.names.items() if not is_blank(cells[v])}",
        '{k: cells[v] or "None" for k, v in self.names.items()}',
        "data/test_reading.py::test_cells_stay_as_typed",
    ),
    Guard(
        "tokens are cached by file and line",
        "data/examples.py",
        "drafts = self.encoder.drafts(conversation)",
        "drafts = globals().setdefault(place, self.encoder.drafts(conversation))",
        "data/test_encoding.py::test_tokens_follow_files_that_change_in_place",
    ),
    # Training
    Guard(
        "packed samples attend to each other",
        "model/model.py",
        "AttendToAncestors(stream, self",
        "AttendToAncestors(replace(stream, ends=np.full_like(stream.ends, len(stream.ends))), self",
        "model/test_parity.py::test_random_trees[gpt2-lora]",
    ),
    Guard(
        "recurrent state crosses packed samples",
        "model/paths.py",
        "_check(network, decoder, chosen_head, stream, expected)",
        "pass",
        "model/test_loading.py::test_hidden_recurrent_state_is_caught_without_the_config",
    ),
    Guard(
        "sft averages averages",
        "training/passes.py",
        "objective(readout, samples, totals)",
        "objective(readout, samples, Totals.of(samples))",
        "training/test_sft.py::test_the_same_batch_split_three_ways_gives_the_same_update[lora]",
    ),
    Guard(
        "rm averages averages",
        "objectives/scores.py",
        "/ totals.groups",
        "/ Totals.of(samples).groups",
        "training/test_stages.py::test_the_update_does_not_depend_on_micro_batches[rm-{}]",
    ),
    Guard(
        "a classifier averages averages",
        "objectives/scores.py",
        "/ totals.samples",
        "/ len(samples)",
        "training/test_stages.py::test_the_update_does_not_depend_on_micro_batches[classes-{}]",
    ),
    Guard(
        "dpo averages averages",
        "objectives/dpo.py",
        "/ totals.groups",
        "/ Totals.of(samples).groups",
        "training/test_stages.py::test_the_update_does_not_depend_on_micro_batches[dpo-{}]",
    ),
    Guard(
        "kto averages averages",
        "objectives/kto.py",
        "/ totals.answers",
        "/ Totals.of(samples).answers",
        "training/test_stages.py::test_the_update_does_not_depend_on_micro_batches[kto-{}]",
    ),
    Guard(
        "ppo averages averages",
        "objectives/ppo.py",
        "errors.sum() / totals.tokens",
        "errors.mean() * len(samples) / totals.samples",
        "training/test_stages.py::test_the_update_does_not_depend_on_micro_batches[ppo-{}]",
    ),
    Guard(
        "grpo averages averages",
        "objectives/grpo.py",
        "losses.sum() / totals.tokens",
        "losses.mean() * len(samples) / totals.samples",
        "training/test_stages.py::test_the_update_does_not_depend_on_micro_batches[grpo-{}]",
    ),
    Guard(
        "bf16 rounds updates away",
        "model/weights.py",
        "parameter.copy_(self.masters[name])",
        "self.masters[name].copy_(parameter.copy_(self.masters[name]))",
        "training/test_sft.py::test_bfloat16_tracks_float32_at_a_tiny_learning_rate",
    ),
    Guard(
        "a resume repeats rows",
        "training/stages/base.py",
        '= facts["batches_read"]',
        "= 0",
        "training/test_resume.py::test_a_killed_and_resumed_run_is_bit_identical[noisy]",
    ),
    Guard(
        "a resume reseeds",
        "training/loop.py",
        "<< 32 | self.step",
        "<< 32 | self.model.weights.version.number",
        "training/test_resume.py::test_a_killed_and_resumed_run_is_bit_identical[noisy]",
    ),
    Guard(
        "half a checkpoint is visible",
        "training/loop.py",
        "with self.writer.publishing(checkpoint_name(self.step)) as draft:",
        "for draft in [self.writer.path / checkpoint_name(self.step)]:",
        "training/test_resume.py::test_a_half_written_checkpoint_is_ignored",
    ),
    Guard(
        "the RL reference is the base model",
        "training/stages/policy.py",
        "self.model.weights.snapshot()",
        "[0 * weight for weight in self.model.weights.snapshot()]",
        "training/test_grpo.py::test_kl_starts_at_zero_also_from_an_adapter[lora]",
    ),
    Guard(
        "the DPO reference is the base model",
        "training/stages/preference.py",
        "self.model.weights.snapshot()",
        "[0 * weight for weight in self.model.weights.snapshot()]",
        "training/test_stages.py::"
        "test_the_reference_is_the_adapter_that_the_run_started_from[lora]",
    ),
    Guard(
        "a score head is not saved",
        "model/scores.py",
        '= state["weight"]',
        '= torch.zeros_like(state["weight"])',
        "model/test_scores.py::test_saved_scores_are_the_same_everywhere[llama-lora-None]",
    ),
    Guard(
        "a value head is not saved",
        "model/saving.py",
        "if model.scoring:",
        'if model.scoring and model.scoring.kind == "score":',
        "model/test_scores.py::test_a_value_head_round_trips[lora]",
    ),
    Guard(
        "a missing head starts anew",
        "model/scores.py",
        "if not saved and not scoring.is_trained:",
        "if False:",
        "model/test_scores.py::test_a_head_that_is_missing_or_of_another_size",
    ),
    Guard(
        "missing weights start anew",
        "model/loading.py",
        'set(report["missing_keys"]) - unread',
        "[]",
        "model/test_loading.py::test_missing_weights_are_an_error",
    ),
    Guard(
        "a score depends on padding",
        "model/decoder.py",
        "pad_sequence(ids, batch_first=True)",
        'pad_sequence(ids, batch_first=True, padding_side="left")',
        "model/test_scores.py::test_saved_scores_are_the_same_everywhere[bloom-lora-None]",
    ),
    Guard(
        "the reward lands on tool output",
        "training/stages/ppo.py",
        "rewards[-1][-1] += score",
        "rewards[-1][-1] += score * sample.weights[sample.loss_indices[0] + len(old) - 1]",
        "objectives/test_objectives.py::test_ppo_advantages",
    ),
    Guard(
        "a NaN gradient under a finite loss is applied",
        "training/optimizer.py",
        "math.isfinite(norm.item()) and ",
        "",
        "training/test_sft.py::test_a_finite_loss_with_a_nan_gradient_is_not_applied",
    ),
    Guard(
        "a NaN loss is applied",
        "training/optimizer.py",
        "finite = math.isfinite(norm.item()) and math.isfinite(loss)",
        "finite = True",
        "training/test_sft.py::test_a_non_finite_step_is_never_applied",
    ),
    # Rollouts and rewards
    Guard(
        "the trainer sends only its first update",
        "rl/sampler.py",
        "self._loaded == self.model.weights.version.updates",
        "self._loaded is not None",
        "training/test_server_runs.py::test_it_equals_the_colocated_run[lora]",
    ),
    Guard(
        "the engine ignores a new adapter",
        "engine/local.py",
        "applying.overwrite_adapter(self.model, state)",
        "pass",
        "engine/test_updates.py::"
        "test_an_updated_engine_equals_a_fresh_one[llama-trainable_model-{}-None]",
    ),
    Guard(
        "the prefix cache outlives an update",
        "engine/builtin.py",
        "self.scheduler.restart(self.scheduler.pool.capacity)",
        "pass",
        "engine/test_generation.py::test_an_updated_engine_equals_a_fresh_one",
    ),
    Guard(
        "merging wears frozen weights down",
        "engine/builtin.py",
        "self.runner.forget_replays()",
        "self.runner.forget_replays(); self.model.adapter.merge_adapter(); "
        "self.model.adapter.unmerge_adapter()",
        "training/test_grpo.py::test_frozen_weights_are_never_written",
    ),
    Guard(
        "a woken engine samples from dropped weights",
        "engine/local.py",
        "if self._missing:",
        "if False:",
        "engine/test_updates.py::test_level_2_drops_the_weights[full]",
    ),
    Guard(
        "the trainer ignores temperature",
        "model/head.py",
        "sampled.options.temperature if sampled else 1",
        "1",
        "training/test_grpo.py::test_sampler_and_trainer_agree_after_each_update",
    ),
    Guard(
        "the trainer ignores top-k and top-p",
        "model/head.py",
        "keep_likeliest(logits, kept, token_ids)",
        "logits",
        "training/test_grpo.py::test_sampler_and_trainer_agree_after_each_update",
    ),
    Guard(
        "the trainer ignores penalties",
        "model/head.py",
        "if sampled and sampled.options.depends_on_history:",
        "if False:",
        "training/test_grpo.py::test_sampler_and_trainer_agree_after_each_update",
    ),
    Guard(
        "a completion is encoded again",
        "engine/sequence.py",
        "token_ids=self.token_ids[self.prompt_length :]",
        "token_ids=[*self.renderer.pieces.encode([self.text.text])[0], *self.stop_ids * "
        "len(self.kept)][: len(self.kept)]",
        "training/test_grpo.py::test_sampler_and_trainer_agree_after_each_update",
    ),
    Guard(
        "earlier turns are encoded again",
        "rl/playing.py",
        "ids = play.sequence.token_ids +",
        "ids = renderer.text_ids(renderer.decode(play.sequence.token_ids, special=True)) +",
        "rl/test_environments.py::test_sampler_and_trainer_agree_across_turns[grpo]",
    ),
    Guard(
        "rounding becomes an advantage",
        "rl/advantages.py",
        "np.ptp(known) > 1e-12 * np.abs(known).max()",
        "known.std() > 0",
        "rl/test_advantages.py::test_rounding_is_no_signal",
    ),
    Guard(
        "the group size is rounded to fit the batch",
        "training/stages/policy.py",
        "n=options.num_generations or 1",
        'n=__import__("math").gcd(options.num_generations, options.batch_size)',
        "training/test_grpo.py::test_no_size_has_to_divide_another",
    ),
    Guard(
        "None becomes a reward of 0",
        "rl/scoring.py",
        "[caller.name][place] = value",
        "[caller.name][place] = value or 0.0",
        "rl/test_rewards.py::test_none_never_becomes_zero",
    ),
    Guard(
        "an exception becomes a reward of 0",
        "rl/rewards/calling.py",
        "where = self._culprit(part, pairs)",
        "return [0.0] * len(places)",
        "rl/test_rewards.py::test_rewards_that_fail",
    ),
    Guard(
        "a deadline is noticed but stops nothing",
        "rl/rewards/deadline.py",
        "raise Overdue",
        "pass",
        "rl/test_rewards.py::test_an_overdue_call_does_not_run_to_its_end[waiting]",
    ),
    Guard(
        "a deadline can't stop a regex",
        "rl/rewards/deadline.py",
        "min(seconds, 1), min(seconds, 1)",
        "0",
        "rl/test_rewards.py::test_an_overdue_call_does_not_run_to_its_end[backtracking]",
    ),
    Guard(
        "a thousands separator scores 0",
        "rl/accuracy.py",
        "(?:,\\d{3}){1,30}(?!\\d)",
        "(?!\\d)",
        "rl/test_reward_accuracy.py::test_right_answers",
    ),
    Guard(
        "a minus sign scores 0",
        "rl/accuracy.py",
        "(?:(?<![\\w)])-\\$?)?",
        "",
        "rl/test_reward_accuracy.py::test_right_answers",
    ),
    Guard(
        "trailing text scores 0",
        "rl/accuracy.py",
        "map(_stated_numbers, marked)) if",
        "map(_last_numbers, marked)) if",
        "rl/test_reward_accuracy.py::test_right_answers",
    ),
    Guard(
        "a list of guesses scores 1",
        "rl/accuracy.py",
        "values.add(_value(other[0]))",
        "pass",
        "rl/test_reward_accuracy.py::test_wrong_answers_and_lists_of_guesses",
    ),
    # Export
    Guard(
        "the merge drops the adapter",
        "model/folding.py",
        "adapter.merge_and_unload()",
        "adapter.unload()",
        "inference/test_export.py::test_an_export_answers_as_its_run_does[gpt2-options2-True]",
    ),
    Guard(
        "a bad merge is not noticed",
        "inference/export/hf.py",
        "probe.check(self._read_back(written, probe, scoring), storage)",
        "Report(storage, 0.0, probe.effect)",
        "inference/test_export.py::test_a_merge_that_loses_the_adapter_is_caught[hf]",
    ),
    Guard(
        "trained embeddings are tied again",
        "model/folding.py",
        "config.tie_word_embeddings = is_tied",
        "config.tie_word_embeddings = was_tied",
        "inference/test_export.py::test_an_adapter_on_one_end_of_a_tied_model_unties_it",
    ),
    Guard(
        "the export has another template",
        "inference/export/prompting.py",
        "if system := renderer.template.system:",
        "if system := None:",
        "inference/test_export.py::test_other_runtimes_get_the_runs_system_prompt_and_variables",
    ),
    Guard(
        "the export lacks the stop token",
        "data/renderer.py",
        "self.generation_config.eos_token_id = self.stop_ids",
        "pass",
        "inference/test_export.py::test_an_exported_base_model_stops_at_the_end_of_its_turn",
    ),
    Guard(
        "a GGUF file lacks the stop token",
        "inference/export/gguf/vocabulary.py",
        '("eot", "eom"), others',
        '("eot", "eom"), renderer.eos_ids',
        "inference/test_export_gguf.py::test_the_file_holds_the_merged_weights[0.01-auto-F16]",
    ),
    Guard(
        "the export clears its folder",
        "inference/export/publishing.py",
        "folder.mkdir(parents=True, exist_ok=True)",
        "shutil.rmtree(folder, ignore_errors=True); folder.mkdir(parents=True)",
        "inference/test_export.py::test_files_in_the_folder_survive",
    ),
    # Inference, serving and jobs
    Guard(
        "results are written only at the end",
        "inference/results.py",
        "if len(self._waiting) >= self._batch_size:",
        "if False:",
        "inference/test_infer.py::test_the_batch_stays_full_while_lines_are_written",
    ),
    Guard(
        "a resumed job writes rows twice",
        "inference/job.py",
        "range(done, total), ranks",
        "range(total), ranks",
        "inference/test_infer.py::test_a_file_that_is_cut_anywhere_is_completed",
    ),
    Guard(
        "an unknown field is ignored",
        "server/fields.py",
        'extra="forbid"',
        'extra="ignore"',
        "server/test_serving.py::test_what_is_not_honoured_is_refused[False]",
    ),
    Guard(
        "a known field is ignored",
        "server/prompts.py",
        "in _SAME_NAMES}",
        'in _SAME_NAMES - {"top_p"}}',
        "server/test_serving.py::test_sampling_fields_reach_the_engine[fields0]",
    ),
    Guard(
        "a stream splits a character",
        "engine/text.py",
        ' and not new.endswith("\\ufffd")',
        "",
        "engine/test_sampling.py::test_stop_strings_and_streaming",
    ),
    Guard(
        "a stream leaks part of a stop string",
        "engine/text.py",
        "self.text[: len(self.text) - held]",
        "self.text",
        "engine/test_sampling.py::test_stop_strings_and_streaming",
    ),
    Guard(
        "a job ends with the UI",
        "ui/jobs.py",
        "start_new_session=True",
        "start_new_session=False",
        "ui/test_watching.py::test_a_job_outlives_the_ui_and_is_found_by_the_next",
    ),
    Guard(
        "a job needs the UI to read its output",
        "ui/jobs.py",
        "stderr=log",
        "stderr=subprocess.PIPE",
        "ui/test_watching.py::test_a_job_outlives_the_ui_and_is_found_by_the_next",
    ),
    Guard(
        "data workers outlive their parent",
        "data/workers.py",
        "threading.Thread(target=_end_with_parent, daemon=True).start()",
        "pass",
        "data/test_preparation.py::test_workers_end_with_a_killed_parent",
    ),
    Guard(
        "ranks outlive their parent",
        "ranks/child.py",
        "os.read(0, 1)",
        "return",
        "ranks/test_processes.py::test_no_rank_outlives_the_command[9]",
    ),
    Guard(
        "a path reaches a shell",
        "ui/jobs.py",
        "*arguments]",
        '*arguments]; command = ["sh", "-c", " ".join(command)]',
        "ui/test_watching.py::test_an_odd_path_stays_literal",
    ),
    Guard(
        "pickled weights are loaded",
        "model/loading.py",
        "use_safetensors=True",
        "use_safetensors=None",
        "model/test_loading.py::test_pickled_weights_are_not_loaded",
    ),
    Guard(
        "a checkpoint holds a pickle",
        "training/checkpoints.py",
        "save_file(whole, folder / TENSORS)",
        'save_file(whole, folder / TENSORS); torch.save(facts, folder / "trainer.pt")',
        "training/test_resume.py::test_only_whole_checkpoints_count",
    ),
    Guard(
        "a model's own code runs unasked",
        "options/data.py",
        "trust_remote_code: bool = False",
        "trust_remote_code: bool = True",
        "model/test_loading.py::test_a_models_own_code_runs_only_when_asked_for",
    ),
    Guard(
        "the server fetches an image",
        "server/prompts.py",
        'raise ApiError(400, "Only text is supported',
        "_"
        "_"
        "i"
        "m"
        "p"
        "o"
        "r"
        "t"
        "_"
        "_"
        "("
        '"'
        "h"
        "t"
        "t"
        "p"
        "."
        "c"
        "l"
        "i"
        "e"
        "n"
        "t"
        '"'
        ').client.HTTPConnection(parts[-1]["image_url"]["url"].split("/")[2]).request("GET", '
        '"/"); raise ApiError(400, "Only text is supported',
        "server/test_serving.py::test_no_url_is_fetched",
    ),
    Guard(
        "a schema's reference reads a file",
        "engine/grammar.py",
        "json.dumps(options.json_schema, allow_nan=False)",
        'open(options.json_schema["$ref"].removeprefix("file://")).read()',
        "engine/test_constraints.py::test_a_reference_never_leaves_its_schema",
    ),
]
