//! Every conformance test runs on the web chat, unless it is listed here under the feature that it needs.

/// Defines `test_web!`, which instantiates a test for the web chat unless its name is listed.
macro_rules! exclude_web_tests {
    ($($missing_feature:literal: [$($name:ident),* $(,)?]),* $(,)?) => {
        macro_rules! test_web {
            $($(($name) => {};)*)*
            ($other:ident) => {
                #[tokio::test]
                async fn $other() {
                    super::$other::<crate::web::browsers::Browsers>().await
                }
            };
        }
    };
}

exclude_web_tests!(
    "rooms": [
        enabled_room_authorizes_only_listed_senders,
        room_accepts_mention_pattern_or_reply_and_rejects_other_messages,
        bot_sender_requires_listing_and_is_loop_limited,
        prompt_names_session_and_requester_and_notifies_requesting_chat,
        doctor_suggestion_authorizes_rejected_message,
        commands_reach_host_with_sender_and_offer_choices,
        quote_is_included_only_for_authorized_author,
        reply_to_thread_message_is_sent_to_thread,
        fetch_messages_includes_bot_and_excludes_unauthorized_senders,
        native_command_runs_only_for_paired_sender,
        status_message_in_room_shows_only_tool_names,
        question_in_room_requires_authorized_answer_addressed_to_bot,
        room_binding_applies_to_threads,
        session_list_is_shown_only_to_paired_users_in_direct_chat,
        stop_in_new_thread_follows_room_binding,
        send_refuses_ambiguous_or_disallowed_input,
        only_approver_rebinds_room_and_log_records_it,
        only_approver_resumes_session_in_room,
        stop_command_denies_next_tool_call_and_is_confirmed,
    ],
    "edits, reactions, forwards or voice notes by users": [
        edit_is_delivered_only_when_text_changes,
        reaction_event_quotes_its_target_message,
        edit_and_reaction_during_downtime_are_delivered_once,
        forwarded_message_is_labeled,
        voice_note_is_transcribed_after_storage,
        verdict_requires_approver_and_open_request_id,
        edit_and_reaction_follow_original_message_without_reassigning_chat,
        unknown_command_is_marked_only_for_paired_senders_own_text,
        stop_hook_requests_missing_reply_once_and_forwards_no_text,
    ],
    "credentials": [
        doctor_reports_missing_or_rejected_token,
        missing_token_is_reported_and_reloaded_from_crlf_env_file,
        rejected_token_is_reported_without_its_value,
        interactive_setup_configures_channel_from_empty_state,
        repeated_setup_changes_no_files,
        setup_pairs_through_running_receiver,
        interrupted_setup_restores_allowlist_policy,
        setup_reads_token_from_stdin,
        setup_does_not_save_rejected_token,
        configure_command_shows_state_and_rejects_token,
        hook_tool_is_inert_when_channel_is_inactive_and_rejects_model_calls,
    ],
    "a remote API with outages, rate limits and a clock": [
        doctor_reports_unreachable_platform,
        photo_is_downloaded_or_event_reports_failure,
        replies_during_outage_are_queued_and_sent_in_order,
        another_process_finishes_reply_and_file_of_killed_session,
        reply_with_lost_response_is_sent_once_or_logged_as_duplicate,
        refused_queued_edit_is_reported_to_chat,
        queued_send_that_is_refused_is_shown_in_status_and_doctor,
        prompt_and_access_notice_survive_outage,
        answered_prompt_is_dropped_unsent,
        queued_reply_is_not_sent_after_access_is_removed,
        queued_reply_that_chat_refuses_is_shown_in_status,
        rate_limited_chat_delays_no_other_chat,
        queued_reply_does_not_answer_later_message,
        failing_progress_updates_do_not_block_answer,
        receiver_retries_after_platform_failures,
        platform_clock_offset_does_not_expire_messages,
        replies_stay_ordered_under_rate_limit,
        partial_reply_failure_reports_sent_parts,
        reply_to_partially_sent_message_is_routed_to_its_session,
        send_during_outage_leaves_message_for_next_process,
    ],
    "a message limit of a few thousand characters": [
        reply_over_ten_parts_is_sent_as_file,
        long_permission_prompt_is_split_with_buttons_on_last_part,
    ],
    "batches of updates, in which 1,000 messages arrive within the test timeout": [
        flood_of_unpaired_senders_does_not_block_owner,
    ],
    "an official plugin": [
        setup_adopts_official_plugin_state,
    ],
);
