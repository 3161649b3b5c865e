// Tidegate for C++17: owning handles over tidegate.h, which documents each call.
// A failure throws tidegate::Error. A refused request is not a failure.

#ifndef TIDEGATE_HPP
#define TIDEGATE_HPP

#include <chrono>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "tidegate.h"

namespace tidegate {

using Duration = std::chrono::microseconds;
using Stats = tidegate_limiter_stats;
using Settings = tidegate_limiter_settings;
using Response = tidegate_response;

class Error : public std::runtime_error {
public:
    Error(tidegate_status status, const std::string &message)
        : std::runtime_error(message), status_(status) {}

    tidegate_status status() const noexcept { return status_; }

private:
    tidegate_status status_;
};

namespace detail {

[[noreturn]] inline void fail() { throw Error(tidegate_last_status(), tidegate_last_error()); }

inline void require(tidegate_status status) {
    if (status != TIDEGATE_OK) fail();
}

template <class T> T *made(T *handle) {
    if (!handle) fail();
    return handle;
}

template <auto release> struct Free {
    template <class T> void operator()(T *handle) const noexcept { release(handle); }
};

// An empty view may point nowhere.
inline const char *bytes(std::string_view text) noexcept { return text.empty() ? "" : text.data(); }

// A setting from any kind of string. NULL, as getenv gives, is an error and not a crash.
class Text {
public:
    Text(const char *text) noexcept {
        if (text) text_ = text;
    }

    template <class String,
              class = std::enable_if_t<std::is_convertible_v<const String &, std::string_view> &&
                                       !std::is_convertible_v<const String &, const char *>>>
    Text(const String &text) : text_(text) {}

    std::string named(const char *name) const {
        if (!text_) throw Error(TIDEGATE_INVALID, name + std::string(" is NULL"));
        // C would read only as far as the NUL.
        if (text_->find('\0') != text_->npos)
            throw Error(TIDEGATE_INVALID, name + std::string(" has a NUL"));
        return std::string(*text_);
    }

private:
    std::optional<std::string_view> text_;
};

// Any std::chrono duration, rounded up. A deadline that has passed leaves no time, and a type's
// max() does not overflow.
struct Time {
    Time() = default;

    template <class Count, class Period> Time(std::chrono::duration<Count, Period> time) noexcept {
        std::chrono::duration<long double, std::micro> exact = time;
        if (exact >= Duration::max() / 2) {
            micros = UINT64_MAX;
        } else if (exact.count() > 0) {
            micros = static_cast<uint64_t>(std::chrono::ceil<Duration>(exact).count());
        }
    }

    uint64_t micros = 0;
};

// In C, 0 would mean the default.
inline uint64_t positive(const char *name, uint64_t value) {
    if (value == 0) throw Error(TIDEGATE_INVALID, name + std::string(" must be above 0"));
    return value;
}

inline Duration duration(uint64_t micros) noexcept {
    return micros > uint64_t{INT64_MAX} ? Duration::max() : Duration(static_cast<int64_t>(micros));
}

inline std::string_view view(tidegate_bytes text) noexcept { return {text.data, text.len}; }

} // namespace detail

using Usages = std::unique_ptr<tidegate_usages, detail::Free<tidegate_usages_free>>;

// True if the request is admitted.
struct [[nodiscard]] Decision : tidegate_decision {
    explicit operator bool() const noexcept { return allowed; }
    Duration retry_after() const noexcept { return detail::duration(retry_after_us); }
    Duration reset_after() const noexcept { return detail::duration(reset_after_us); }

    // Of the limiter that this describes, or empty. The text is static.
    std::string_view name{};
};

// True if the estimate is admitted. Destroyed unsettled, it leaves the estimate charged.
class [[nodiscard]] Reservation {
public:
    explicit operator bool() const noexcept { return decision.allowed; }

    // After a refusal, or a second time, it does nothing.
    void settle(uint64_t actual) { detail::require(tidegate_settle(handle_.release(), actual)); }

    Decision decision;

private:
    friend class Limiter;
    friend class PendingReservation;
    Reservation(const Decision &answer, tidegate_reservation *handle) noexcept
        : decision(answer), handle_(handle) {}

    std::unique_ptr<tidegate_reservation, detail::Free<tidegate_reservation_free>> handle_;
};

class ManualClock {
public:
    explicit ManualClock(detail::Time unix_time = {})
        : handle_(detail::made(tidegate_clock_new(unix_time.micros))) {}

    void advance(detail::Time by) const {
        detail::require(tidegate_clock_advance(get(), by.micros));
    }

    Duration now() const {
        uint64_t unix_time = 0;
        detail::require(tidegate_clock_now(get(), &unix_time));
        return detail::duration(unix_time);
    }

    const tidegate_clock *get() const noexcept { return handle_.get(); }

private:
    std::unique_ptr<tidegate_clock, detail::Free<tidegate_clock_free>> handle_;
};

// Each setter returns the options, so that calls chain.
class Options {
public:
    Options &name(detail::Text name) {
        name_ = name.named("name");
        return *this;
    }
    Options &store(detail::Text url) {
        store_ = url.named("store");
        return *this;
    }
    Options &time_zone(detail::Text name) {
        time_zone_ = name.named("time_zone");
        return *this;
    }
    Options &algorithm(tidegate_algorithm algorithm) {
        raw_.algorithm = algorithm;
        return *this;
    }
    Options &mode(tidegate_mode mode) {
        raw_.mode = mode;
        return *this;
    }
    Options &on_outage(tidegate_on_outage on_outage) {
        raw_.on_outage = on_outage;
        return *this;
    }
    Options &node(tidegate_node_scope node) {
        raw_.node = node;
        return *this;
    }
    Options &dry_run(bool dry_run = true) {
        raw_.dry_run = dry_run;
        return *this;
    }

    Options &reveal_keys(bool reveal_keys = true) {
        raw_.reveal_keys = reveal_keys;
        return *this;
    }

    Options &ban(detail::Time time) {
        raw_.ban_us = detail::positive("ban", time.micros);
        return *this;
    }

    // The lengths of a key's first ban, its second and so on.
    Options &bans(std::initializer_list<detail::Time> times) {
        bans_.clear();
        for (auto time : times) bans_.push_back(time.micros);
        detail::positive("the number of bans", bans_.size());
        return *this;
    }

    // The clock must last until the limiter is made.
    Options &clock(const ManualClock &clock) {
        raw_.clock = clock.get();
        return *this;
    }

    Options &sync_interval(detail::Time time) {
        raw_.sync_interval_us = detail::positive("sync_interval", time.micros);
        return *this;
    }

    Options &timeout(detail::Time time) {
        raw_.timeout_us = detail::positive("timeout", time.micros);
        return *this;
    }

    Options &max_keys(uint64_t max_keys) {
        raw_.max_keys = detail::positive("max_keys", max_keys);
        return *this;
    }

private:
    friend class InFlight;
    friend class Limiter;

    // It points into these options.
    tidegate_options raw() const noexcept {
        tidegate_options raw = raw_;
        raw.name = name_ ? name_->c_str() : nullptr;
        raw.store = store_ ? store_->c_str() : nullptr;
        raw.time_zone = time_zone_ ? time_zone_->c_str() : nullptr;
        raw.bans_us = bans_.data();
        raw.ban_count = bans_.size();
        return raw;
    }

    tidegate_options raw_ = TIDEGATE_OPTIONS_INIT;
    std::optional<std::string> name_, store_, time_zone_;
    std::vector<uint64_t> bans_;
};

// A call that may not have its answer yet. While poll() gives nothing, watch fd().
// A block, a reset or a flush that has succeeded gives a decision that only admits.
class [[nodiscard]] Pending {
public:
    // `start` is one of the tidegate_*_async calls, given its two outputs.
    template <class Start> static Pending of(Start start, std::string_view name = {}) {
        Pending call;
        call.decision_.name = name;
        tidegate_pending *handle = nullptr;
        tidegate_status status = start(&call.decision_, &handle);
        call.handle_.reset(handle);
        if (status != TIDEGATE_PENDING) detail::require(status);
        return call;
    }

    std::optional<Decision> poll() {
        tidegate_status status =
            handle_ ? tidegate_pending_poll(handle_.get(), &decision_) : TIDEGATE_OK;
        if (status == TIDEGATE_PENDING) return std::nullopt;
        detail::require(status);
        if (handle_) decision_.name = detail::view(tidegate_pending_name(handle_.get()));
        return decision_;
    }

    // Only after poll() has given nothing. It is open until this object is destroyed.
    int fd() {
        int fd = tidegate_pending_fd(handle_.get());
        if (fd < 0) detail::fail();
        return fd;
    }

private:
    friend class PendingReservation;
    friend class PendingUsage;
    Pending() { decision_.allowed = true; }

    Decision decision_{};
    std::unique_ptr<tidegate_pending, detail::Free<tidegate_pending_free>> handle_;
};

// As Pending, except that only the first answer holds the reservation.
class [[nodiscard]] PendingReservation {
public:
    std::optional<Reservation> poll() {
        auto decision = call_.poll();
        if (!decision) return std::nullopt;
        auto *waited = call_.handle_.get();
        return Reservation(*decision,
                           waited ? tidegate_pending_reservation(waited) : at_once_.release());
    }

    int fd() { return call_.fd(); }

private:
    friend class Limiter;
    PendingReservation(Pending call, tidegate_reservation *at_once) noexcept
        : call_(std::move(call)), at_once_(at_once) {}

    Pending call_;
    std::unique_ptr<tidegate_reservation, detail::Free<tidegate_reservation_free>> at_once_;
};

// As Pending. While poll() gives NULL, watch fd(). The answer lasts as long as this object.
class [[nodiscard]] PendingUsage {
public:
    const tidegate_usages *poll() {
        if (!usages_ && call_.poll())
            usages_.reset(detail::made(tidegate_pending_usage(call_.handle_.get())));
        return usages_.get();
    }

    int fd() { return call_.fd(); }

private:
    friend class Limiter;
    PendingUsage(Pending call, tidegate_usages *at_once) noexcept
        : call_(std::move(call)), usages_(at_once) {}

    Pending call_;
    Usages usages_;
};

// Any threads may call one limiter at once. Destroying it flushes, for a bounded time.
class Limiter {
public:
    explicit Limiter(detail::Text rate, const Options &options = {}) {
        tidegate_options raw = options.raw();
        handle_.reset(detail::made(tidegate_limiter_new(rate.named("rate").c_str(), &raw)));
        name_ = detail::view(tidegate_name(get()));
    }

    // Shares this limiter's counts and options. Either may outlive the other.
    [[nodiscard]] Limiter with_rate(detail::Text rate) const {
        return Limiter(Adopt{}, detail::made(tidegate_with_rate(get(), rate.named("rate").c_str())));
    }

    [[nodiscard]] bool allow(std::string_view key) const noexcept {
        return tidegate_allow(get(), detail::bytes(key), key.size());
    }

    Decision check(std::string_view key, uint64_t cost = 1) const {
        return decide(tidegate_check, key, cost);
    }
    Decision peek(std::string_view key, uint64_t cost = 1) const {
        return decide(tidegate_peek, key, cost);
    }

    Decision wait(std::string_view key, uint64_t cost, detail::Time timeout) const {
        return decide(tidegate_wait, key, cost, timeout.micros);
    }

    // Nothing, and no charge, if the answer needs a wait on the store.
    [[nodiscard]] std::optional<Decision> try_check(std::string_view key, uint64_t cost = 1) const {
        Decision decision{{}, name_};
        tidegate_status status = keyed(tidegate_try_check, key, cost, &decision);
        if (status == TIDEGATE_WOULD_WAIT) return std::nullopt;
        detail::require(status);
        return decision;
    }

    Pending check_async(std::string_view key, uint64_t cost = 1) const {
        return start(tidegate_check_async, key, cost);
    }
    Pending peek_async(std::string_view key, uint64_t cost = 1) const {
        return start(tidegate_peek_async, key, cost);
    }

    Pending wait_async(std::string_view key, uint64_t cost, detail::Time timeout) const {
        return start(tidegate_wait_async, key, cost, timeout.micros);
    }

    Reservation reserve(std::string_view key, uint64_t cost) const {
        Decision decision{{}, name_};
        tidegate_reservation *made = nullptr;
        detail::require(keyed(tidegate_reserve, key, cost, &decision, &made));
        return {decision, made};
    }

    PendingReservation reserve_async(std::string_view key, uint64_t cost) const {
        tidegate_reservation *made = nullptr;
        auto reserve = [&](auto decision, auto pending) {
            return keyed(tidegate_reserve_async, key, cost, decision, &made, pending);
        };
        Pending call = Pending::of(reserve, name_);
        return {std::move(call), made};
    }

    Usages usage(std::string_view key) const {
        return Usages(detail::made(tidegate_usage_of(get(), detail::bytes(key), key.size())));
    }

    Usages known_usage(std::string_view key) const {
        return Usages(detail::made(tidegate_known_usage_of(get(), detail::bytes(key), key.size())));
    }

    PendingUsage usage_async(std::string_view key) const {
        tidegate_usages *read = nullptr;
        Pending call = Pending::of(
            [&](auto, auto pending) { return keyed(tidegate_usage_of_async, key, &read, pending); });
        return {std::move(call), read};
    }

    void block(std::string_view key, detail::Time length) const {
        detail::require(keyed(tidegate_block, key, length.micros));
    }

    Pending block_async(std::string_view key, detail::Time length) const {
        return Pending::of([&](auto, auto pending) {
            return keyed(tidegate_block_async, key, length.micros, pending);
        });
    }

    Pending reset_async(std::string_view key) const {
        return Pending::of(
            [&](auto, auto pending) { return keyed(tidegate_reset_async, key, pending); });
    }

    Pending flush_async(detail::Time timeout) const {
        return Pending::of([&](auto, auto pending) {
            return tidegate_flush_async(get(), timeout.micros, pending);
        });
    }

    void charge(std::string_view key, uint64_t cost) const {
        detail::require(keyed(tidegate_charge, key, cost));
    }
    void refund(std::string_view key, uint64_t cost) const {
        detail::require(keyed(tidegate_refund, key, cost));
    }
    void reset(std::string_view key) const { detail::require(keyed(tidegate_reset, key)); }
    void reset_all() const { detail::require(tidegate_reset_all(get())); }
    void flush(detail::Time timeout) const {
        detail::require(tidegate_flush(get(), timeout.micros));
    }
    void after_fork() const { detail::require(tidegate_after_fork(get())); }
    void close() const { detail::require(tidegate_close(get())); }

    void set_rate(detail::Text rate) const {
        detail::require(tidegate_set_rate(get(), rate.named("rate").c_str()));
    }

    Stats stats() const {
        Stats stats{};
        detail::require(tidegate_stats(get(), &stats, sizeof stats));
        return stats;
    }

    Settings settings() const {
        Settings settings{};
        detail::require(tidegate_settings(get(), &settings, sizeof settings));
        return settings;
    }

    Response http_response(const Decision &decision,
                           tidegate_header_style style = TIDEGATE_HEADERS_X_RATELIMIT) const {
        Response response;
        detail::require(tidegate_http_response(get(), &decision, style, &response));
        return response;
    }

    const tidegate_limiter *get() const noexcept { return handle_.get(); }

private:
    struct Adopt {
        explicit Adopt() = default;
    };
    Limiter(Adopt, tidegate_limiter *handle) noexcept
        : handle_(handle), name_(detail::view(tidegate_name(handle))) {}

    template <class Call, class... Rest>
    tidegate_status keyed(Call call, std::string_view key, Rest... rest) const {
        return call(get(), detail::bytes(key), key.size(), rest...);
    }

    template <class Call, class... Rest>
    Decision decide(Call call, std::string_view key, Rest... rest) const {
        Decision decision{{}, name_};
        detail::require(keyed(call, key, rest..., &decision));
        return decision;
    }

    template <class Call, class... Rest>
    Pending start(Call call, std::string_view key, Rest... rest) const {
        return Pending::of([&](auto... outputs) { return keyed(call, key, rest..., outputs...); },
                           name_);
    }

    std::unique_ptr<tidegate_limiter, detail::Free<tidegate_limiter_free>> handle_;
    std::string_view name_;
};

// One of a key's places, true if it was granted. It is held until it is released or destroyed.
class [[nodiscard]] Permit {
public:
    Permit() = default;
    Permit(Permit &&other) noexcept : raw_(std::exchange(other.raw_, {})) {}
    ~Permit() { release(); }

    Permit &operator=(Permit other) noexcept {
        std::swap(raw_, other.raw_);
        other.release();
        return *this;
    }

    explicit operator bool() const noexcept { return raw_.granted; }
    tidegate_reason reason() const noexcept { return raw_.reason; }
    uint64_t limit() const noexcept { return raw_.limit; }
    uint64_t remaining() const noexcept { return raw_.remaining; }

    void release() noexcept {
        if (raw_.hold) tidegate_release(&raw_);
    }

private:
    friend class InFlight;
    friend class PendingPermit;
    tidegate_permit raw_{};
};

// A permit that may not have come yet. While poll() gives nothing, watch fd(). It gives the permit
// once, and destroying it before that leaves nothing taken.
class [[nodiscard]] PendingPermit {
public:
    std::optional<Permit> poll() {
        if (ready_) return std::exchange(ready_, std::nullopt);
        tidegate_status status = tidegate_pending_poll(handle_.get(), nullptr);
        if (status == TIDEGATE_PENDING) return std::nullopt;
        detail::require(status);
        Permit permit;
        detail::require(tidegate_pending_permit(handle_.get(), &permit.raw_));
        return permit;
    }

    // Only after poll() has given nothing. It is open until this object is destroyed.
    int fd() {
        int fd = tidegate_pending_fd(handle_.get());
        if (fd < 0) detail::fail();
        return fd;
    }

private:
    friend class InFlight;
    std::optional<Permit> ready_;
    std::unique_ptr<tidegate_pending, detail::Free<tidegate_pending_free>> handle_;
};

// At most `limit` holders for each key. Any threads may call it at once, and permits may outlive it.
class InFlight {
public:
    explicit InFlight(uint64_t limit, const Options &options = {}) {
        tidegate_options raw = options.raw();
        handle_.reset(detail::made(tidegate_in_flight_new(limit, &raw)));
    }

    // Shares this one's holders and options. Either may outlive the other.
    [[nodiscard]] InFlight with_limit(uint64_t limit) const {
        return InFlight(Handle(detail::made(tidegate_with_limit(get(), limit))));
    }

    Permit acquire(std::string_view key, detail::Time timeout = {}) const {
        Permit permit;
        detail::require(
            tidegate_acquire(get(), detail::bytes(key), key.size(), timeout.micros, &permit.raw_));
        return permit;
    }

    PendingPermit acquire_async(std::string_view key, detail::Time timeout = {}) const {
        PendingPermit call;
        Permit permit;
        tidegate_pending *handle = nullptr;
        tidegate_status status = tidegate_acquire_async(get(), detail::bytes(key), key.size(),
                                                        timeout.micros, &permit.raw_, &handle);
        call.handle_.reset(handle);
        if (status == TIDEGATE_PENDING) return call;
        detail::require(status);
        call.ready_ = std::move(permit);
        return call;
    }

    void flush(detail::Time timeout) const {
        detail::require(tidegate_in_flight_flush(get(), timeout.micros));
    }

    const tidegate_in_flight *get() const noexcept { return handle_.get(); }

private:
    using Handle = std::unique_ptr<tidegate_in_flight, detail::Free<tidegate_in_flight_free>>;
    explicit InFlight(Handle handle) noexcept : handle_(std::move(handle)) {}

    Handle handle_;
};

// One of several checks made together. It borrows the limiter and the key.
inline tidegate_request request(const Limiter &limiter, std::string_view key,
                                uint64_t cost = 1) noexcept {
    return {limiter.get(), detail::bytes(key), key.size(), cost};
}

inline Decision check_all(const std::vector<tidegate_request> &requests) {
    Decision decision{};
    tidegate_bytes name{};
    detail::require(tidegate_check_all_named(requests.data(), requests.size(), &decision, &name));
    decision.name = detail::view(name);
    return decision;
}

inline Pending check_all_async(const std::vector<tidegate_request> &requests) {
    return Pending::of([&](Decision *decision, auto pending) {
        tidegate_bytes name{};
        auto status = tidegate_check_all_named_async(requests.data(), requests.size(), decision,
                                                     &name, pending);
        decision->name = detail::view(name);
        return status;
    });
}

// The key to check for a CORS preflight from the holder of `key`.
inline std::string preflight_key(std::string_view key) {
    std::string made(key.size() + TIDEGATE_PREFLIGHT_EXTRA, '\0');
    size_t len = 0;
    detail::require(
        tidegate_http_preflight_key(detail::bytes(key), key.size(), made.data(), made.size(), &len));
    return made;
}

class TrustedProxies {
public:
    explicit TrustedProxies(detail::Text list = "", uint32_t ipv6_prefix = 64)
        : handle_(detail::made(tidegate_proxies_new(list.named("list").c_str()))) {
        detail::require(tidegate_proxies_set_ipv6_prefix(handle_.get(), ipv6_prefix));
    }

    // `peer` is an address as text, and `forwarded_for` every X-Forwarded-For line in order.
    std::string client_key(std::string_view peer,
                           const std::vector<std::string_view> &forwarded_for = {}) const {
        std::vector<tidegate_bytes> lines;
        for (auto line : forwarded_for) lines.push_back({detail::bytes(line), line.size()});
        tidegate_client_key key;
        detail::require(tidegate_http_client_key_from_text(get(), detail::bytes(peer), peer.size(),
                                                           lines.data(), lines.size(), &key));
        return {key.text, key.len};
    }

    const tidegate_proxies *get() const noexcept { return handle_.get(); }

private:
    std::unique_ptr<tidegate_proxies, detail::Free<tidegate_proxies_free>> handle_;
};

// Finds which of some routes applies to a request.
class Routes {
public:
    explicit Routes(const std::vector<tidegate_route> &routes)
        : handle_(detail::made(tidegate_routes_new(routes.data(), routes.size()))),
          size_(routes.size()) {}

    // The limits that a request must pass: indexes of routes, or TIDEGATE_ROUTE_UNLISTED.
    std::vector<ptrdiff_t> find_all(std::string_view method, std::string_view path,
                                    bool is_decoded = false) const {
        std::vector<ptrdiff_t> places(size_ + 1);
        size_t count = 0;
        detail::require(tidegate_routes_find_all(get(), detail::bytes(method), method.size(),
                                                 detail::bytes(path), path.size(), is_decoded,
                                                 places.data(), places.size(), &count));
        places.resize(count);
        return places;
    }

    // The first of those, or TIDEGATE_ROUTE_EXEMPT.
    ptrdiff_t find(std::string_view method, std::string_view path, bool is_decoded = false) const {
        ptrdiff_t place = 0;
        detail::require(tidegate_routes_find(get(), detail::bytes(method), method.size(),
                                             detail::bytes(path), path.size(), is_decoded, &place));
        return place;
    }

    const tidegate_routes *get() const noexcept { return handle_.get(); }

private:
    std::unique_ptr<tidegate_routes, detail::Free<tidegate_routes_free>> handle_;
    size_t size_;
};

// Stands for a key in any call of Admin. `top` and `controls` give the digits.
struct Digest {
    explicit Digest(detail::Text text) : digits(text.named("digest")) {}
    std::string digits;
};

namespace detail {

// A key or a Digest, which it borrows.
struct Client {
    template <class Key, class = std::enable_if_t<std::is_convertible_v<const Key &, std::string_view>>>
    Client(const Key &key) noexcept : data(bytes(key)), len(std::string_view(key).size()) {}
    Client(const char *key, size_t key_len) noexcept : data(key), len(key_len) {}
    Client(const Digest &digest) noexcept : data(digest.digits.c_str()), len(TIDEGATE_DIGEST) {}

    const char *data;
    size_t len;
};

} // namespace detail

// A view of a Redis or shm:// store, for support and operations.
class Admin {
public:
    using Listings = std::unique_ptr<tidegate_listings, detail::Free<tidegate_listings_free>>;
    using Usages = tidegate::Usages;
    using Controls = std::unique_ptr<tidegate_controls, detail::Free<tidegate_controls_free>>;
    using Top = std::unique_ptr<tidegate_top, detail::Free<tidegate_top_free>>;
    using Ranking = std::unique_ptr<tidegate_ranking, detail::Free<tidegate_ranking_free>>;
    using Changes = std::unique_ptr<tidegate_changes, detail::Free<tidegate_changes_free>>;

    explicit Admin(detail::Text store, detail::Time timeout = std::chrono::seconds(5))
        : handle_(detail::made(tidegate_admin_new(store.named("store").c_str(),
                                                  timeout.micros))) {}

    // A view over the same connection, whose changes have this reason in the log.
    Admin because(detail::Text reason) const {
        return Admin(detail::made(tidegate_admin_because(get(), reason.named("reason").c_str())));
    }

    Listings list() const { return Listings(detail::made(tidegate_admin_list(get()))); }

    Usages status(detail::Text name, detail::Client key) const {
        return Usages(detail::made(
            tidegate_admin_status(get(), name.named("name").c_str(), key.data, key.len)));
    }

    void reset(detail::Text name, detail::Client key) const {
        detail::require(tidegate_admin_reset(get(), name.named("name").c_str(), key.data, key.len));
    }

    Controls block(detail::Text name, detail::Client key, detail::Time length = day) const {
        return act(tidegate_admin_block, name, key.data, key.len, length.micros);
    }

    Controls exempt(detail::Text name, detail::Client key, detail::Time length = day) const {
        return act(tidegate_admin_exempt, name, key.data, key.len, length.micros);
    }

    Controls block_many(detail::Text name, const std::vector<std::string> &keys,
                        detail::Time length = day) const {
        return act(tidegate_admin_block_many, name, views(keys).data(), keys.size(), length.micros);
    }

    Controls exempt_many(detail::Text name, const std::vector<std::string> &keys,
                         detail::Time length = day) const {
        return act(tidegate_admin_exempt_many, name, views(keys).data(), keys.size(), length.micros);
    }

    Controls unset_many(detail::Text name, const std::vector<std::string> &keys) const {
        return act(tidegate_admin_unset_many, name, views(keys).data(), keys.size());
    }

    Controls set_at_most(detail::Text name, detail::Text rate, detail::Time length = day) const {
        return act(tidegate_admin_set_at_most, name, rate.named("rate").c_str(), length.micros);
    }

    Controls override_rate(detail::Text name, detail::Client key, detail::Text rate,
                           detail::Time length = day) const {
        return act(tidegate_admin_override, name, key.data, key.len, rate.named("rate").c_str(),
                   length.micros);
    }

    Controls set_rate(detail::Text name, detail::Text rate, detail::Time length = day) const {
        return act(tidegate_admin_set_rate, name, rate.named("rate").c_str(), length.micros);
    }

    Controls set_dry_run(detail::Text name, bool dry_run, detail::Time length = day) const {
        return act(tidegate_admin_set_dry_run, name, dry_run, length.micros);
    }

    Controls unset(detail::Text name) const { return act(tidegate_admin_unset, name); }
    Controls unset(detail::Text name, detail::Client key) const {
        return act(tidegate_admin_unset_key, name, key.data, key.len);
    }

    Controls controls(detail::Text name) const { return act(tidegate_admin_controls, name); }
    Controls controls(detail::Text name, detail::Client key) const {
        return act(tidegate_admin_controls_on, name, key.data, key.len);
    }

    Top top(size_t count = 10) const {
        return Top(detail::made(tidegate_admin_top(get(), nullptr, count)));
    }
    Top top(detail::Text name, size_t count = 10) const {
        return Top(detail::made(tidegate_admin_top(get(), name.named("name").c_str(), count)));
    }

    Ranking rank(const tidegate_rank_options &options) const {
        return Ranking(detail::made(tidegate_admin_rank(get(), &options)));
    }

    Changes log() const { return Changes(detail::made(tidegate_admin_log(get()))); }

    const tidegate_admin *get() const noexcept { return handle_.get(); }

private:
    static constexpr std::chrono::hours day{24};

    explicit Admin(tidegate_admin *handle) noexcept : handle_(handle) {}

    static std::vector<tidegate_bytes> views(const std::vector<std::string> &keys) {
        std::vector<tidegate_bytes> all;
        for (const auto &key : keys) all.push_back({key.data(), key.size()});
        return all;
    }

    template <class Call, class... Rest>
    Controls act(Call call, detail::Text name, Rest... rest) const {
        return Controls(detail::made(call(get(), name.named("name").c_str(), rest...)));
    }

    std::unique_ptr<tidegate_admin, detail::Free<tidegate_admin_free>> handle_;
};

} // namespace tidegate

#endif // TIDEGATE_HPP
