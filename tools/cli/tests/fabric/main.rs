//! `btl-verbs fabric` against the real OpenSM, on ibsim.

mod check;
mod failures;
mod mcast;
mod path;
mod sl2vl;
mod subnet;
mod topologies;

const QOS: &str = "qos TRUE\n";
const DROP_5: &str = "0,1,2,3,4,15,6,7,8,9,10,11,12,13,14,7";
