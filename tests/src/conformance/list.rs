//! The names of the cases. One that is missing here is reported as dead code.

/// Passes the list to the macro that is named.
#[doc(hidden)]
#[macro_export]
macro_rules! with_cases {
    ($($receiver:tt)*) => {
        $($receiver)*! {
            addresses {
                an_address_survives_its_text_and_binary_forms
                a_table_numbers_its_peers_and_a_bad_address_fails_alone
                a_stranger_can_be_answered_looked_up_and_inserted
                removing_a_peer_ends_its_operations_and_its_handle
                idle_peers_make_room_for_new_ones_and_come_back
                a_datagram_is_dropped_unless_a_receive_is_posted
            }
            atomics {
                every_operation_on_every_type_matches_plain_arithmetic
                atomics_apply_in_the_order_posted
                atomics_of_several_peers_and_the_cpu_lose_no_update
                a_bad_atomic_fails_alone_and_changes_nothing
            }
            bulk {
                pages_land_where_they_are_mapped_with_one_completion
                a_bad_page_refuses_the_whole_write
                many_shuffled_parts_go_there_and_back_and_each_is_counted
                a_scatter_reaches_many_peers_and_names_the_one_that_failed
                a_paged_write_ends_once_when_cancelled_or_closed
                a_tally_counts_its_own_immediates_early_and_late
                a_tally_fails_on_its_deadline_or_its_senders_death
                a_batch_is_one_pending_line_whichever_way_it_goes
                a_stuck_endpoint_says_what_each_operation_waits_for
            }
            completion {
                a_send_at_the_inject_level_needs_nothing_of_its_peer
                a_send_at_the_transmit_level_outlives_its_sender
                a_send_at_the_delivery_level_waits_for_its_receive
                the_commit_level_is_refused_by_name
                a_quiet_operation_reports_only_failure
                a_fence_holds_later_operations_behind_earlier_ones
                a_cancelled_receive_completes_once_and_matches_nothing
                a_cancelled_send_never_arrives_and_holds_nothing_up
                a_deadline_ends_only_what_is_unfinished
                an_access_to_a_peer_that_does_not_poll_times_out
                posts_are_busy_until_completions_are_taken
            }
            connections {
                a_connection_carries_private_data_then_messages_and_accesses
                a_rejection_carries_private_data_and_fails_receives
                a_close_or_a_death_is_a_shutdown_at_the_other_end
                requests_beyond_the_backlog_are_turned_away
                clients_that_were_accepted_or_rejected_leave_the_listener_its_slots
                simultaneous_attempts_make_separate_connections
                a_half_open_connection_ends_in_an_error
            }
            counters {
                each_kind_of_operation_reaches_its_own_counter
                a_regions_counter_moves_once_the_bytes_are_there
                triggered_operations_start_in_threshold_order
                an_arrival_sets_off_a_chain_of_deferred_work
            }
            events {
                user_events_are_peeked_and_taken_in_order
                a_dead_peer_fails_all_that_waits_for_it_and_nothing_else
                a_watched_peers_death_is_reported_with_nothing_posted
                a_peer_that_closes_is_reported_as_closed
                a_stall_is_reported_at_both_ends_and_loses_nothing
            }
            lifecycle {
                enabling_names_the_binding_that_is_missing
                endpoints_share_an_address_vector_and_keep_queues_apart
                what_is_in_use_cannot_be_closed_and_what_is_closed_is_stale
                a_close_drains_its_sends
                a_drain_ends_at_its_deadline
                closing_at_once_returns_every_buffer
                statistics_count_traffic_errors_and_depths
            }
            matching {
                tagged_and_untagged_messages_never_meet
                a_burst_meets_receives_of_every_sort_in_order
                the_oldest_eligible_receive_wins
                the_oldest_eligible_message_wins
                a_directed_receive_takes_only_its_peers_message
                a_peek_describes_a_message_and_leaves_it
                a_claimed_message_goes_only_to_its_claimant
                a_discarded_message_completes_only_at_its_sender
                short_of_room_payloads_wait_at_their_sender
            }
            messages {
                every_size_arrives_when_expected
                every_size_arrives_when_unexpected
                lengths_around_the_packet_size_arrive
                completions_describe_their_operations
                an_inject_is_copied_and_brings_no_completion
                lists_are_gathered_and_scattered
                static_bytes_are_sent_but_never_received_into
                an_endpoint_sends_to_itself
                messages_of_mixed_sizes_match_in_the_order_sent
                a_burst_longer_than_every_queue_arrives_in_order
                four_nodes_exchange_all_to_all
                truncation_stores_the_prefix_and_gives_both_lengths
            }
            multi_receive {
                messages_lie_end_to_end_until_too_little_is_free
                a_message_that_does_not_fit_goes_to_the_next_buffer
                only_a_message_longer_than_the_whole_buffer_is_truncated
                a_cancelled_buffer_is_released_once_after_its_messages
                messages_wait_in_order_for_room_for_their_completions
            }
            opaque {
                messages_pass_through_the_bounce_pool
                regions_are_written_and_read
                requiring_peer_to_peer_refuses_what_no_device_reaches
                a_failed_copy_fails_only_its_operation
            }
            remote {
                writes_of_every_size_change_only_their_range
                reads_of_every_size_fetch_their_range
                lists_and_injects_are_written_and_read
                an_immediate_is_reported_once_its_bytes_are_there
                a_wrong_key_range_or_right_fails_alone_and_changes_nothing
                keys_are_chosen_or_random_and_addresses_offsets_or_virtual
                a_revoked_region_comes_back_and_its_key_fails
                nothing_is_written_after_a_revoke
                a_window_lends_part_of_a_region_under_its_own_key
                one_region_serves_several_domains
                an_endpoint_reaches_its_own_region
                accesses_beyond_the_targets_limits_wait_their_turn
            }
        }
    };
}
