#include "expect.h"

#include <tidegate.hpp>

using namespace std::chrono_literals;
using namespace std::string_view_literals;
using tidegate::Limiter;
using tidegate::Options;

template <class Call> static bool throws(const char *cause, Call call) {
    try {
        call();
    } catch (const tidegate::Error &error) {
        return error.status() == TIDEGATE_INVALID && strstr(error.what(), cause);
    }
    return false;
}

static void verbs() {
    tidegate::ManualClock clock(24h);
    Limiter limiter("10/day", Options().name("api").clock(clock).timeout(1s).max_keys(100));
    EXPECT(limiter.allow("key"sv.substr(0, 1)) && limiter.allow(std::string_view()));
    EXPECT(limiter.check("k", 9) && !limiter.peek("k"));
    EXPECT(limiter.check("k").retry_after() == 24h && limiter.peek("k").reset_after() == 24h);
    EXPECT(limiter.http_response(limiter.check("k")).status == 429);
    limiter.refund("k", 4);
    limiter.charge("k", 1);
    EXPECT(limiter.try_check("k")->remaining == 2);
    limiter.set_rate("20/day");
    EXPECT(limiter.check_async("k", 12).poll()->allowed && !*limiter.peek_async("k").poll());
    EXPECT(!limiter.wait("k", 1, -1s) && limiter.wait("k", 1, 24h) && clock.now() == 48h);
    limiter.reset("k");
    EXPECT(limiter.peek("k").remaining == 20 && limiter.reset_async("k").poll());
    limiter.after_fork();
    limiter.flush(1s);
    EXPECT(limiter.stats().connected && limiter.settings().timeout_us == TIDEGATE_SECOND);

    Limiter route("1/day", Options().clock(clock));
    auto both = {tidegate::request(limiter, "k", 2), tidegate::request(route, "k")};
    EXPECT(tidegate::check_all(both) && !*tidegate::check_all_async(both).poll());
    clock.advance(24h);

    Limiter moved = std::move(route);
    EXPECT(moved.allow("k") && !route.allow("k"));
    moved.close();
    EXPECT(tidegate::Routes({{"/a", true}, {"POST /b", false}}).find("POST", "/%62") == 1);
    EXPECT(tidegate::Routes({{"/a/*", false}}).find_all("GET", "/a/../b").size() == 2);
    EXPECT(tidegate::TrustedProxies("", 32).client_key("2001:db8:1::1") == "2001:db8::/32");
    EXPECT(tidegate::TrustedProxies("10.0.0.1").client_key("10.0.0.1:80", {"192.0.2.1"}) ==
           "192.0.2.1");
}

static void rates() {
    tidegate::ManualClock clock;
    Limiter pro = Limiter("1/month", Options().clock(clock).time_zone("Asia/Tokyo"))
                      .with_rate("5,000,000,000/month");
    EXPECT(pro.check("k", 5'000'000'000).reset_after() == 31 * 24h - 9h);
    EXPECT(pro.with_rate("5,000,000,001/month").check_async("k").poll()->allowed);
    EXPECT(throws("window", [&] { (void)pro.with_rate("1/day"); }));
    EXPECT(tidegate::preflight_key("k") == "\377preflight:k");
}

static void errors() {
    EXPECT(throws("9 pr day", [] { Limiter("9 pr day"); }));
    EXPECT(throws("rate has a NUL", [] { Limiter("1/s\0; 5/day"sv); }));
    EXPECT(throws("name has a NUL", [] { Options().name("a\0b"sv); }));
    const char *unset = getenv("TIDEGATE_NO_SUCH_VARIABLE");
    EXPECT(throws("store is NULL", [&] { Options().store(unset); }));
    EXPECT(throws("rate is NULL", [&] { Limiter{unset}; }));
    EXPECT(Limiter(std::string("1/s"), Options().name(std::string("api"))).allow("k"));
    EXPECT(throws("timeout must be above 0", [] { Options().timeout(-1s); }));
    EXPECT(throws("unknown mode 7", [] { Limiter("1/s", Options().mode(7)); }));
    EXPECT(throws("needs a store", [] { Limiter("1/s", Options().mode(TIDEGATE_MODE_STRICT)); }));
    EXPECT(throws("1 millisecond", [] { Limiter("1/s").block("k", std::chrono::seconds(0)); }));
    EXPECT(throws("window", [] { Limiter("1/s").set_rate("1/day"); }));
}

static void durations() {
    tidegate::ManualClock clock;
    Limiter limiter("1/hour", Options().clock(clock).timeout(0.5s));
    EXPECT(limiter.settings().timeout_us == 500 * TIDEGATE_MILLISECOND);
    EXPECT(limiter.allow("k") && limiter.wait("k", 1, std::chrono::seconds::max()));
    EXPECT(!limiter.wait("k", 1, std::chrono::hours::min()));
    clock.advance(1ns);
    EXPECT(clock.now() == 1h + 1us);
}

int main() {
    verbs();
    rates();
    durations();
    errors();
}
