//! Other ways out than plain IPv4: IPv6, and a company's proxy.

use varek_tests::{is_brief, on_each_backend};

use super::world::World;
use super::{CURL, INSPECT, MODES, PROXY, on_the_host};

#[test]
fn a_name_at_an_ipv6_address_is_reached_in_each_mode_and_its_neighbour_is_not() {
    on_each_backend(|site| {
        let world = World::new(site);
        let script = "get -k https://six.example.com/hello; refused -k https://refused-six.example.com/hello
                      refused -k https://[2001:db8::11]/hello";
        // Only the first depends on the hooks, and emulation is slow.
        let modes = if is_brief() { &MODES[..1] } else { &MODES };
        for &(mode, action) in modes {
            let run = world.run(&mode.replace("allowed.", "six.")).shell(&format!("{CURL}{script}"));
            let stream = world.audited(run).said("greetings").stream();
            let reached =
                stream.decisions().find(|it| it.text("action") == action && it.allowed()).expect(action);
            if action == "net.connect" {
                assert_eq!(
                    (reached.object(), reached.text("via")),
                    ("[2001:db8::10]:443", site.backend.decides_via())
                );
            }
        }
        assert_eq!(world.log("web.log").matches("GET six.").count(), modes.len());
        world.never_saw(&["2001:db8::11"]);
    });
}

#[test]
fn an_upstream_proxy_carries_allowed_names_and_hears_of_no_other() {
    on_the_host(|site| {
        let world = World::new(site);
        let script = "get -k https://allowed.example.com/hello; refused -k https://other.example.com/hello
                      refused -x 192.0.2.53:3128 -k https://other.example.com/hello";
        for (mode, more) in [(PROXY, ""), (INSPECT, "refused https://allowed.example.com/private")] {
            let run = world.run(&format!("{mode}\nproxy upstream http://192.0.2.53:3128"));
            world.audited(run.shell(&format!("{CURL}{script}\n{more}"))).said("greetings");
        }
        let log = world.log("web.log");
        let count = |text| log.matches(text).count();
        assert_eq!(
            [count("GET allowed."), count("CONNECT allowed.example.com:443"), count("visit 192.0.2.10")],
            [2, 3, 3],
            "{log}"
        );
        world.never_saw(&["other.", "/private"]);
    });
}
