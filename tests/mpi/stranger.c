/* stranger HOST PORT: sends a message to a rank whose port it knows, and nothing else. It succeeds
 * if the rank refuses it. */
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OK(call) ((call) >= 0 ? (void)0 : (fprintf(stderr, "%s failed\n", #call), exit(2)))

int main(int argc, char **argv) {
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *addresses;
    struct fid_cq *queue;
    struct fid_ep *endpoint;
    hints->caps = FI_TAGGED;
    hints->addr_format = FI_SOCKADDR_IN;
    hints->ep_attr->type = FI_EP_RDM;
    hints->fabric_attr->prov_name = strdup("cambric");
    OK(argc - 3);
    OK(fi_getinfo(FI_VERSION(1, 17), argv[1], argv[2], 0, hints, &info));
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    OK(fi_domain(fabric, info, &domain, NULL));
    OK(fi_av_open(domain, &(struct fi_av_attr){0}, &addresses, NULL));
    OK(fi_cq_open(domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_UNSPEC}, &queue, NULL));
    OK(fi_endpoint(domain, info, &endpoint, NULL));
    OK(fi_ep_bind(endpoint, &addresses->fid, 0));
    OK(fi_ep_bind(endpoint, &queue->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_enable(endpoint));
    OK(fi_av_insert(addresses, info->dest_addr, 1, NULL, 0, NULL) - 1);

    struct fi_cq_err_entry error = {0};
    OK(fi_tsendmsg(endpoint, &(struct fi_msg_tagged){0}, FI_TRANSMIT_COMPLETE));
    if (fi_cq_sread(queue, &(struct fi_cq_entry){0}, 1, NULL, -1) == -FI_EAVAIL) fi_cq_readerr(queue, &error, 0);
    puts(error.err ? fi_strerror(error.err) : "it was admitted");
    return error.err != FI_EKEYREJECTED;
}
