use anyhow::Result;

use super::*;
use crate::SveLength::{Bits, Half, Longest, Off};
use crate::{El2, LevelOptions, NodeId, SveLength};

#[derive(Default)]
struct Facts {
    release: &'static str,
    has_series: bool,
    hides_nv2: bool,
    guest_has_series: bool,
    has_vhost: bool,
}

impl LevelFacts for Facts {
    fn release(&self) -> &str {
        self.release
    }

    fn has_series(&self) -> bool {
        self.has_series
    }

    fn hides_nv2_from_guests(&self) -> bool {
        self.hides_nv2
    }

    fn kernel_mentions(&self, _: FileId, _: &str) -> Result<bool> {
        Ok(self.guest_has_series)
    }

    fn longest_vector(&self) -> Option<u16> {
        Some(512)
    }

    fn has_vhost_net(&self) -> bool {
        self.has_vhost
    }

    fn has_vhost_vsock(&self) -> bool {
        self.has_vhost
    }
}

/// A node at `level` with a chain of guests, each with a lent share.
fn chain(level: usize, el2s: &[El2], sve_vl: SveLength) -> Node {
    let guest = |el2: &El2| Guest {
        vmm: VmmKind::Nestvm,
        program: None,
        machine: Machine {
            kernel: FileId(0),
            modules: None,
            initramfs: FileId(1),
            config: LevelOptions {
                el2: Some(*el2),
                sve_vl: Some(sve_vl),
                ..Default::default()
            }
            .or_defaults(),
            boot_args: Vec::new(),
            is_debugged: false,
        },
        vsock: Vhost::Preferred,
        steal_time: false,
        has_balloon: false,
        switches: None,
        servers: Vec::new(),
        node: chain(level + 1, &el2s[1..], sve_vl),
    };
    let share = Share {
        mount_point: "/src".into(),
        read_only: false,
        channel: Channel::VirtioFs,
    };
    Node {
        id: NodeId::first(level),
        role: Role::Forward,
        devices: vec![Device {
            id: DeviceId("share0".into()),
            kind: Kind::Share(share),
            route: Route::Lend,
        }],
        client: None,
        reports: Reports::default(),
        guests: el2s.first().map(guest).into_iter().collect(),
    }
}

/// L1 to L3 after L0 has looked at them.
fn adapted(facts: &Facts, l2: El2, sve_vl: SveLength) -> Result<Vec<Guest>> {
    let mut l0 = chain(0, &[El2::Vhe, l2, El2::Off], sve_vl);
    let without_sve = adapt(&mut l0, facts)?;
    let l2 = &l0.guests[0].node.guests[0];
    assert_eq!(
        without_sve == [l2.node.id],
        l2.machine.config.sve_vl != sve_vl
    );
    Ok(l0.descendants().cloned().collect())
}

fn lengths(
    release: &'static str,
    has_series: bool,
    l2: El2,
    asked: SveLength,
) -> Result<Vec<SveLength>> {
    let facts = Facts {
        release,
        has_series,
        ..Default::default()
    };
    Ok(adapted(&facts, l2, asked)?
        .iter()
        .map(|it| it.machine.config.sve_vl)
        .collect())
}

#[test]
fn sve_is_withheld_only_where_it_would_crash_the_host() {
    for release in [
        "6.16.0",
        "6.17.0-1004-aws",
        "6.18.39+deb13-arm64",
        "6.19",
        "7.0.3",
    ] {
        assert_eq!(
            lengths(release, false, El2::Vhe, Longest).unwrap(),
            [Bits(512), Off, Off]
        );
    }
    for (release, has_series, el2) in [
        ("6.18.40", false, El2::Vhe),
        ("7.1.0-rc1", false, El2::Vhe),
        ("6.18.15", true, El2::Vhe),
        ("6.18.15", false, El2::Off),
    ] {
        assert_eq!(
            lengths(release, has_series, el2, Half).unwrap(),
            [Bits(256), Half, Half]
        );
    }
    let refusal = lengths("6.18.15", false, El2::Vhe, Bits(128)).unwrap_err();
    assert!(
        refusal.to_string().contains("L2 had both EL2 and SVE"),
        "{refusal}"
    );
}

#[test]
fn a_hidden_nv2_matters_only_to_a_guest_that_must_offer_el2() {
    let l1s_arguments = |hides_nv2, guest_has_series, l2| {
        let facts = Facts {
            hides_nv2,
            guest_has_series,
            ..Default::default()
        };
        adapted(&facts, l2, Off).map(|guests| guests[0].machine.boot_args.join(" "))
    };
    assert_eq!(
        l1s_arguments(true, true, El2::Vhe).unwrap(),
        "arm64.hidden_nv2"
    );
    assert_eq!(l1s_arguments(true, false, El2::Off).unwrap(), "");
    assert_eq!(l1s_arguments(false, false, El2::Vhe).unwrap(), "");
    let refusal = l1s_arguments(true, false, El2::Vhe).unwrap_err();
    assert!(
        refusal.to_string().contains("hides FEAT_NV2 from L1"),
        "{refusal}"
    );
}

#[test]
fn a_level_settles_vhost_for_its_own_guests_only() {
    for (has_vhost, l1) in [(true, Vhost::Preferred), (false, Vhost::No)] {
        let guests = adapted(
            &Facts {
                has_vhost,
                ..Default::default()
            },
            El2::Vhe,
            Off,
        )
        .unwrap();
        assert_eq!([guests[0].vsock, guests[1].vsock], [l1, Vhost::Preferred]);
    }
}

#[test]
fn below_a_failed_loan_everything_is_relayed() {
    let mut l2 = chain(2, &[El2::Off], Off);
    relay_instead_of_lending(&mut l2);
    let shares = l2.subtree().flat_map(Node::shares);
    assert_eq!(
        Vec::from_iter(shares.map(|(device, share)| (device.route.clone(), share.channel))),
        [
            (Route::Relay, Channel::Vsock),
            (Route::Relay, Channel::VirtioFs)
        ]
    );
}

#[test]
fn a_guest_speaks_only_for_its_own_subtree() {
    use crate::{Event, Rendezvous};
    let mut l1 = chain(1, &[El2::Off], Off);
    let up = |node| Event::Up {
        node,
        kernel: String::new(),
    };
    let (node, guest) = (NodeId::first(1), NodeId::HOST);
    let switch = Event::Rendezvous(Rendezvous::Switch(Vec::new()));
    for event in [
        up(NodeId::HOST),
        up(NodeId { level: 1, index: 1 }),
        up(NodeId::first(3)),
        Event::NoTrapLog(String::new()),
        Event::SveWithheld { node, guest },
        switch.clone(),
    ] {
        assert!(!event.may_come_from(&l1), "{event:?}");
    }
    l1.guests[0].node.role = Role::Work(Worker::default());
    for event in [up(node), up(NodeId::first(2)), switch] {
        assert!(event.may_come_from(&l1), "{event:?}");
    }
}
