//! One suite over every store, for what each supports.
#![cfg(not(tidegate_loom))]

mod controls;
mod fleet;
mod incidents;
mod limits;
mod plans;
mod quotas;
mod rates;
mod retrying;
mod routes;
mod stage;
mod verbs;

use std::time::Duration;

use tidegate::Limiter;
use tidegate_testkit::sum_over_threads;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

/// Makes a test of each case, on a store of its own.
macro_rules! cases {
    ($stage:expr; $($module:ident::$case:ident,)+) => {$(
        #[test]
        fn $case() {
            crate::$module::$case(&$stage);
        }
    )+};
}

/// What a store must do if it has the capability that the group is named for.
macro_rules! group {
    (any, $stage:expr) => {
        cases! { $stage;
            limits::a_hundred_threads_get_exactly_the_limit,
            limits::a_cost_over_the_limit_never_fits_and_is_not_charged,
            limits::a_limit_of_zero_refuses_the_first_call,
            limits::a_sliding_window_does_not_double_at_its_edge,
            limits::each_algorithm_gives_back_by_its_formula,
            limits::a_daily_quota_beside_a_rate_admits_exactly_the_quota,
            limits::the_largest_limit_and_window_are_exact,
            limits::keys_are_any_bytes,
            limits::the_real_clock_is_exact_too,
            rates::a_key_keeps_what_it_used_under_another_rate,
            rates::a_window_left_out_keeps_the_first_rate,
            rates::closing_a_limiter_from_with_rate_leaves_the_first_open,
            rates::a_month_ends_by_the_calendar,
            rates::a_zone_starts_days_weeks_and_months_at_its_midnight,
            rates::a_sliding_day_follows_daylight_time,
            rates::the_largest_quota_is_exact,
            verbs::check_reports_what_is_left_and_a_refusal_costs_nothing,
            verbs::peek_charges_nothing,
            verbs::wait_sleeps_as_long_as_it_must_or_not_at_all,
            verbs::charge_goes_over_the_limit,
            verbs::set_rate_keeps_what_is_used,
            verbs::a_refused_route_takes_nothing_from_its_group,
            verbs::a_dry_run_admits_all_and_counts_what_it_would_refuse,
            verbs::async_verbs_answer_like_the_others,
            verbs::flush_after_fork_and_close_can_be_repeated,
            quotas::usage_has_each_rate,
            plans::an_unlimited_window_counts_and_never_refuses,
            plans::known_usage_has_what_the_node_admitted,
            quotas::every_verb_counts_its_refusals_and_names_its_limiter,
        }
    };
    (buckets, $stage:expr) => {
        cases! { $stage;
            limits::a_burst_is_admitted_at_once_and_refills_at_the_rate,
            limits::what_has_drained_does_not_come_back_with_a_flush,
            rates::a_bucket_drains_at_the_rate_last_applied,
            plans::a_plan_that_lifts_a_bucket_fills_it_no_further_than_its_burst,
        }
    };
    (lowering, $stage:expr) => {
        cases! { $stage;
            verbs::a_refund_gives_back_no_more_than_is_used,
            verbs::reset_frees_one_key,
            routes::usage_block_and_reset_of_a_client_reach_its_routes,
            routes::a_route_stays_listed_for_as_long_as_it_has_counts,
            quotas::a_reservation_settles_for_less_or_more,
            quotas::a_reservation_settles_in_the_window_that_it_charged,
            quotas::settling_for_more_reaches_the_windows_that_go_on,
            quotas::reservations_on_the_real_clock_add_up,
            quotas::a_bucket_gets_back_only_what_has_not_drained,
            quotas::a_block_refuses_every_verb_until_its_end,
            quotas::a_ban_lasts_its_time_whatever_the_window_does,
            plans::each_further_ban_is_longer_until_a_day_has_passed,
            retrying::a_banned_key_is_told_to_wait_for_its_rate_too,
            retrying::whoever_sleeps_retry_after_is_admitted,
            quotas::blocks_outlive_a_flood_of_keys_and_bans,
            quotas::reset_all_frees_everyone_or_is_a_clear_error,
            rates::another_billing_day_keeps_the_count_and_moves_its_end,
        }
    };
    (sharing, $stage:expr) => {
        cases! { $stage;
            fleet::a_key_used_up_on_one_node_is_refused_on_another,
            fleet::use_on_several_nodes_adds_up,
            fleet::counts_outlive_the_node_that_closes,
            fleet::after_close_a_verb_takes_effect_or_fails,
            fleet::other_names_and_dry_runs_count_apart,
            fleet::a_keys_own_rate_is_judged_by_the_use_of_every_node,
            fleet::a_large_monthly_quota_in_a_zone_adds_up,
            fleet::stats_count_the_nodes_and_those_that_disagree,
        }
    };
    (operating, $stage:expr) => {
        cases! { $stage;
            fleet::a_refund_or_reset_reaches_every_node,
            fleet::an_admin_sees_and_resets_a_key_without_the_rate,
            quotas::usage_has_what_other_nodes_spent,
            quotas::a_block_reaches_every_node_and_a_reset_lifts_it,
            quotas::a_ban_starts_once_whichever_nodes_refuse,
            retrying::a_node_that_only_heard_of_a_ban_gives_the_same_wait,
            controls::each_reaches_four_nodes_and_a_late_one_until_it_is_unset,
            controls::each_ends_by_itself,
            routes::an_admin_and_a_node_that_serves_no_request_reach_a_clients_routes,
            controls::a_block_beats_an_override_which_beats_with_rate_which_beats_set,
            controls::a_monthly_rate_with_no_day_keeps_the_billing_day,
            controls::one_that_does_not_fit_is_refused_with_the_cause,
            controls::status_judges_by_the_rate_that_was_applied,
            controls::top_adds_up_the_nodes_and_its_digests_name_the_keys,
            incidents::a_network_covers_the_addresses_in_it,
            incidents::a_malformed_network_is_an_error_and_changes_nothing,
            incidents::of_a_block_and_an_exemption_the_narrower_wins,
            incidents::an_exempt_key_is_counted_and_fills_a_bucket_no_further_than_its_burst,
            incidents::at_most_lowers_every_rate_but_an_overrides,
            incidents::top_samples_admissions_and_networks_once_it_is_asked,
            incidents::the_log_has_each_change_with_its_reason_and_no_secret,
            plans::an_admin_shows_and_imposes_unlimited_rates,
            plans::bans_grow_across_nodes_and_for_one_that_starts_later,
        }
    };
    (never_over, $stage:expr) => {
        cases! { $stage; fleet::racing_nodes_never_pass_the_limit, }
    };
    (growing_only, $stage:expr) => {
        cases! { $stage;
            verbs::what_would_lower_a_count_is_a_clear_error,
            rates::another_billing_day_is_a_clear_error,
            quotas::what_a_growing_count_cannot_do_is_a_clear_error,
        }
    };
}

macro_rules! stores {
    ($($(#[$attribute:meta])* $name:ident = $stage:expr => $($group:ident),+;)+) => {$(
        $(#[$attribute])*
        mod $name {
            use crate::stage::Stage;
            $(group!($group, $stage);)+
        }
    )+};
}

stores! {
    memory = Stage::Memory => any, buckets, lowering;
    shm = Stage::shm() => any, buckets, lowering, sharing, operating, never_over;
    redis_eventual = Stage::redis("eventual") => any, buckets, lowering, sharing, operating;
    redis_leased = Stage::redis("leased") => any, buckets, lowering, sharing, operating, never_over;
    redis_strict = Stage::redis("strict") => any, buckets, lowering, sharing, operating, never_over;
    #[cfg(feature = "gossip")]
    gossip = Stage::Gossip => any, sharing, growing_only;
}

/// How many of this many requests are admitted.
fn passes(limiter: &Limiter, key: &str, requests: usize) -> usize {
    (0..requests).filter(|_| limiter.allow(key)).count()
}

fn remaining(limiter: &Limiter, key: &str) -> u64 {
    limiter.peek(key, 1).remaining
}
