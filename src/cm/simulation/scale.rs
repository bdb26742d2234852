//! Thousands of ranks connect at once, on one InfiniBand fabric.

use std::time::Duration;

use fastrand::Rng;

use super::network::{CONNECT_TIMEOUT, Link, Network, create_listen_address};
use crate::{
    cm::PathCache,
    read_simulation_variable,
    verbs::{CmAddress, LinkKind},
    wire::connection::Port,
};

/// Each host has one port, with an IP address and a GID, and one path cache.
fn create_cluster(host_count: usize, ranks_per_host: usize) -> Network {
    let (mut network, mut rng) = (Network::new(Box::new(|_| Link::Working)), Rng::with_seed(1));
    for host in 0..host_count {
        let paths = PathCache::with_capacity(2 * host_count.min(32 * ranks_per_host));
        let ip = CmAddress::Ip(([10, 0, (host >> 8) as u8, host as u8], 0).into());
        let gid = CmAddress::Ib { gid: (host as u128).to_be_bytes(), pkey: 0xffff, port: 0 };
        for node_rank in 0..ranks_per_host {
            let addresses = [ip, gid].map(|address| create_listen_address(address, 16, node_rank)).into();
            let port = Port { link: LinkKind::InfiniBand, subnet_prefix: 0, rate_mbps: None, addresses };
            network.add_rank(rng.u64(..), vec![port], paths.clone());
        }
    }
    network
}

/// Every rank connects to its peers at the same moment. Requires one connection for each pair, and returns the time.
fn connect_all(network: &mut Network, list_peers: impl Fn(usize) -> Vec<usize>) -> Duration {
    let infos: Vec<_> = (0..network.ranks.len()).map(|peer| network.decode_peer(0, peer).unwrap()).collect();
    let mut expected_pairs = Vec::new();
    for rank in 0..infos.len() {
        for peer in list_peers(rank) {
            network.connect(rank, &infos[peer], false);
            expected_pairs.push([rank.min(peer), rank.max(peer)]);
        }
    }
    network.run(CONNECT_TIMEOUT * 100);
    assert_eq!(network.final_failures, []);
    let mut pairs: Vec<_> =
        network.established.iter().map(|other| other.ranks).map(|[a, b]| [a.min(b), a.max(b)]).collect();
    pairs.sort_unstable();
    expected_pairs.sort_unstable();
    expected_pairs.dedup();
    assert!(pairs == expected_pairs, "{} connections for {} pairs", pairs.len(), expected_pairs.len());
    let time = network.established[pairs.len() - 1].time;
    let Network { request_count, administrator, .. } = &network;
    let (rank_count, answer_count, drop_count) =
        (infos.len(), administrator.answer_count, administrator.drop_count);
    println!(
        "{rank_count} ranks made {} connections in {time:.2?} with {request_count} requests; the SA answered \
         {answer_count} queries and dropped {drop_count}",
        pairs.len()
    );
    time
}

/// In a torus of 16 by 32 by any number of ranks.
fn list_neighbours(rank: usize, rank_count: usize) -> Vec<usize> {
    let sizes = [32, 16, rank_count / 512];
    let position = [rank % 32, rank / 32 % 16, rank / 512];
    let shift = |offsets: [usize; 3]| {
        let [x, y, z] =
            [0, 1, 2].map(|axis| (position[axis] + sizes[axis] + offsets[axis] - 1) % sizes[axis]);
        x + 32 * y + 512 * z
    };
    (0..27).map(|index| shift([index % 3, index / 3 % 3, index / 9])).filter(|&peer| peer != rank).collect()
}

fn is_full_scale() -> bool {
    read_simulation_variable("SIMULATION_FULL_SCALE") == Some(1)
}

#[test]
fn an_all_to_all_queries_each_pair_of_hosts_once() {
    let (host_count, rank_count) = (32, if is_full_scale() { 1024 } else { 256 });
    let mut network = create_cluster(host_count, rank_count / host_count);
    // All in the same order, so that the first ranks get a request from everyone.
    let time = connect_all(&mut network, |rank| (0..rank_count).filter(|&peer| peer != rank).collect());
    assert!(network.administrator.answer_count <= host_count * host_count);
    assert!(time < CONNECT_TIMEOUT / 2);
}

#[test]
fn a_stencil_queries_each_pair_of_neighbouring_hosts_once() {
    let rank_count = if is_full_scale() { 16_384 } else { 2048 };
    let mut network = create_cluster(rank_count / 32, 32);
    let time = connect_all(&mut network, |rank| list_neighbours(rank, rank_count));
    // A host has one row of the torus.
    assert!(network.administrator.answer_count <= 9 * rank_count / 32);
    assert!(time < CONNECT_TIMEOUT / 4);
}

#[test]
fn an_overloaded_administrator_delays_connections_and_fails_none() {
    let rank_count = if is_full_scale() { 16_384 } else { 2048 };
    let mut network = create_cluster(rank_count, 1);
    let time = connect_all(&mut network, |rank| list_neighbours(rank, rank_count));
    assert!(network.administrator.drop_count > network.administrator.answer_count);
    assert!(network.administrator.answer_count <= 26 * rank_count);
    assert!(!is_full_scale() || time > CONNECT_TIMEOUT);
}

#[test]
fn a_dead_administrator_fails_the_connection() {
    let mut network = create_cluster(2, 1);
    network.administrator.is_down = true;
    network.connect(0, &network.decode_peer(0, 1).unwrap(), false);
    network.run(CONNECT_TIMEOUT * 2);
    std::assert_matches!(network.final_failures[..], [(0, time)] if time >= CONNECT_TIMEOUT * 9 / 10);
}

#[test]
fn a_busy_peer_gets_one_request_from_each_rank_however_long_it_takes() {
    let mut network = create_cluster(32, 32);
    network.ranks[0].service_time = Duration::from_millis(100);
    let time = connect_all(&mut network, |rank| if rank == 0 { Vec::new() } else { vec![0] });
    assert!(time > CONNECT_TIMEOUT * 5);
    assert_eq!(network.request_count, 1023);
}

#[test]
fn an_all_to_all_of_slow_ranks_outlasts_connect_timeout() {
    let mut network = create_cluster(8, 16);
    network.ranks.iter_mut().for_each(|rank| rank.service_time = Duration::from_millis(200));
    let time = connect_all(&mut network, |rank| (0..128).filter(|&peer| peer != rank).collect());
    assert!(time > CONNECT_TIMEOUT * 2);
}
