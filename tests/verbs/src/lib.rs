//! Checks of the engine that hold on any RDMA transport. The verbs and EFA suites both run them.

pub mod absent;
pub mod cache;
pub mod choice;
pub mod processes;

/// Makes a `#[test]` of each check, for the transport of this [`Config`](cambric::Config).
#[macro_export]
macro_rules! rdma_tests {
    ($config:expr) => {
        $crate::rdma_tests!($config;
            absent::a_window_is_served_by_the_nic_and_its_pages_can_be_used_again
            absent::a_revoked_window_does_not_reach_the_next_one_on_its_pages
            absent::a_revoked_key_of_the_devices_does_not_reach_the_next_region_on_its_pages
            absent::the_receiver_of_a_cancelled_send_cannot_read_the_next_from_its_buffer
            cache::an_address_that_is_mapped_again_gives_its_new_bytes
            cache::a_file_that_loses_its_pages_gives_its_new_bytes
            choice::auto_prefers_rdma_to_udp_and_shared_memory_to_both
            choice::an_ip_address_and_port_lead_to_rdma
            choice::without_udp_an_ip_address_and_port_are_refused_at_once
            choice::a_peer_without_rdma_is_reached_by_udp
            choice::a_peer_that_rdma_does_not_reach_is_reached_by_udp
            processes::every_operation_on_a_killed_process_ends_once
            processes::a_peer_that_is_stopped_at_first_contact_ends_up_on_rdma
        );
    };
    ($config:expr; $($module:ident::$check:ident)*) => {$(
        #[test]
        fn $check() {
            $crate::$module::$check(&$config);
        }
    )*};
}
