//! The names of the cases. One that is missing here is reported as dead code.

/// Passes the list to the macro that is named.
#[doc(hidden)]
#[macro_export]
macro_rules! with_cases {
    ($($receiver:tt)*) => {
        $($receiver)*! {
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
