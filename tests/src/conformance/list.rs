//! The names of the cases. One that is missing here is reported as dead code.

/// Passes the list to the macro that is named.
#[doc(hidden)]
#[macro_export]
macro_rules! with_cases {
    ($($receiver:tt)*) => {
        $($receiver)*! {
            bulk {
                pages_land_where_they_are_mapped_with_one_completion
                a_bad_page_refuses_the_whole_write
                a_scatter_reaches_many_peers_and_names_the_one_that_failed
                a_paged_write_ends_once_when_cancelled_or_closed
                a_tally_counts_its_own_immediates_early_and_late
                a_tally_fails_on_its_deadline_or_its_senders_death
                a_stuck_endpoint_says_what_each_operation_waits_for
            }
            opaque {
                messages_pass_through_the_bounce_pool
                regions_are_written_and_read
                requiring_peer_to_peer_refuses_what_no_device_reaches
                a_failed_copy_fails_only_its_operation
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
        }
    };
}
